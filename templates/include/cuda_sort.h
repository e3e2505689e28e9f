// ---- Sorting sparse ids. In these kernels each tensor has arguments[0] blocks, and writes the buffers numbered
// arguments[2].

constexpr int DIGITS = THREADS;

struct Sorter {
    const Step& step;
    const i64 block, shift, target;
    const Batch batch;
    const i64 tiles;

    INLINE Sorter(const Step& step, const Launch& launch, i64 index)
        : step(step), block(blockIdx.x % launch.arguments[0]), shift(launch.arguments[1]), target(launch.arguments[2]),
          batch(step.tensors[index], step.arrays + index * ARRAYS), tiles((batch.count + SORT_TILE - 1) / SORT_TILE) {}
    INLINE Sorter(const Step& step, const Launch& launch) : Sorter(step, launch, launch.first + blockIdx.x / launch.arguments[0]) {}

    INLINE u32 key(i64 index) const { return shift ? batch.tensor.keys[1 - target][index] : checked_id(step, batch, index); }
    INLINE u32 value(i64 index) const { return shift ? batch.tensor.order[1 - target][index] : carried(index); }
    INLINE u32 digit(u32 key) const { return key >> shift & (DIGITS - 1); }
    INLINE u32& count(u32 digit, i64 tile) const { return batch.tensor.counts[DIGITS + digit * tiles + tile]; }

    // Finds the id's bag by a binary search, which ends at some bag whatever the offsets are.
    INLINE u32 carried(i64 index) const {
        if (!batch.bag_count()) return u32(index);
        if (!batch.arrays[OFFSETS]) return batch.carried(index, u32(index) / (u32(batch.count) / u32(batch.bag_count())));
        i64 low = 0, high = batch.bag_count();
        while (high - low > 1) {
            const i64 middle = (low + high) / 2;
            if (batch.offset(middle) <= index) low = middle; else high = middle;
        }
        return batch.carried(index, low);
    }

    INLINE void check_bags(const Launch& launch) const {
        if (!shift && batch.tensor.id_bytes) check_offsets(step, batch, block * THREADS + threadIdx.x, launch.arguments[0] * THREADS);
    }
};

// A small batch takes two launches. First each block sorts a tile by a bitonic network, with each id's index in the
// low half of its word, which keeps equal ids in their order.
KERNEL(4) optgen_sort_tiles(const Step step, const Launch launch) {
    const Sorter sorter(step, launch);
    sorter.check_bags(launch);
    if (sorter.block >= sorter.tiles) return;
    __shared__ u64 words[SORT_TILE];
    const i64 first = sorter.block * SORT_TILE;
    const int count = int(minimum<i64>(sorter.batch.count - first, SORT_TILE));
    FOR_LANES(round, SORT_TILE / THREADS, 0) {
        const int place = round * THREADS + threadIdx.x;
        if (place < count) words[place] = u64(sorter.key(first + place)) << 32 | (first + place);
    }
    __syncthreads();
    // Every comparison puts the smaller word first, so the places past the count need no padding.
    for (int half = 1; half < count; half *= 2) {
        for (int distance = half; distance; distance /= 2) {
            FOR_LANES(round, SORT_TILE / THREADS / 2, 0) {
                const int pair = round * THREADS + threadIdx.x, low = pair + (pair & -distance);
                const int high = low ^ (distance == half ? 2 * half - 1 : distance);
                if (high >= count) continue;
                const u64 a = words[low], b = words[high];
                if (a > b) words[low] = b, words[high] = a;
            }
            __syncthreads();
        }
    }
    const Tensor& tensor = sorter.batch.tensor;
    for (int place = threadIdx.x; place < count; place += THREADS) {
        tensor.keys[sorter.target][first + place] = u32(words[place] >> 32);
        tensor.order[sorter.target][first + place] = sorter.carried(u32(words[place]));
    }
}

// Then each thread finds the slot of one id: it counts those that come before it in every tile, by binary searches.
KERNEL(4) optgen_join_tiles(const Step step, const Launch launch) {
    constexpr int SEARCHES = 16;  // side by side, so that their loads are in flight together
    const Sorter sorter(step, launch);
    const Tensor& tensor = sorter.batch.tensor;
    const int index = int(sorter.block) * THREADS + threadIdx.x, count = int(sorter.batch.count);
    if (index >= count) return;
    const u32* const keys = tensor.keys[1];
    const u32 key = keys[index];
    int slot = 0;
    for (int first = 0; first < count; first += SEARCHES * SORT_TILE) {
        int before[SEARCHES] = {};
        for (int reach = SORT_TILE; reach; reach /= 2) {
            FOR_LANES(k, SEARCHES, 0) {
                const int probe = first + k * SORT_TILE + before[k] + reach - 1;
                const u32 other = keys[minimum(probe, count - 1)];
                const bool is_inside = probe < count && before[k] < SORT_TILE;
                before[k] += is_inside && (other < key || (other == key && probe < index)) ? reach : 0;
            }
        }
        FOR_LANES(k, SEARCHES, 0) slot += before[k];
    }
    tensor.keys[0][slot] = key, tensor.order[0][slot] = tensor.order[1][index];
}

// A large batch takes a radix sort. Its round is three kernels: count, scan, scatter. It orders by the byte at bit
// arguments[1]. Tensor::counts holds each digit's total, and then its count in each tile.

INLINE u32 inclusive_scan(u32 value) {
    for (int distance = 1; distance < WARP; distance *= 2) {
        const u32 before = __shfl_up_sync(0xFFFFFFFFu, value, distance);
        if (threadIdx.x % WARP >= distance) value += before;
    }
    return value;
}

KERNEL(4) optgen_count(const Step step, const Launch launch) {
    const Sorter sorter(step, launch);
    sorter.check_bags(launch);
    if (sorter.block >= sorter.tiles) return;
    __shared__ u32 counts[DIGITS];
    counts[threadIdx.x] = 0;
    __syncthreads();
    FOR_LANES(round, SORT_TILE / THREADS, 0) {
        const i64 index = sorter.block * SORT_TILE + round * THREADS + threadIdx.x;
        if (index < sorter.batch.count) atomicAdd(&counts[sorter.digit(sorter.key(index))], 1u);
    }
    __syncthreads();
    sorter.count(threadIdx.x, sorter.block) = counts[threadIdx.x];
}

// A warp for each digit turns the tiles' counts into their offsets.
KERNEL(4) optgen_scan(const Step step, const Launch launch) {
    const Sorter sorter(step, launch);
    if (!sorter.tiles) return;
    const u32 digit = u32(sorter.block * THREADS + threadIdx.x) / WARP;
    u32 total = 0;
    for (i64 first = 0; first < sorter.tiles; first += WARP) {
        const i64 tile = first + threadIdx.x % WARP;
        const u32 count = tile < sorter.tiles ? sorter.count(digit, tile) : 0, through = total + inclusive_scan(count);
        if (tile < sorter.tiles) sorter.count(digit, tile) = through - count;
        total = __shfl_sync(0xFFFFFFFFu, through, WARP - 1);
    }
    if (threadIdx.x % WARP == 0) sorter.batch.tensor.counts[digit] = total;
}

// Sums the values of the block's earlier threads.
INLINE u32 sum_before(u32 value) {
    __shared__ u32 warp_totals[THREADS / WARP];
    const u32 through = inclusive_scan(value);
    if (threadIdx.x % WARP == WARP - 1) warp_totals[threadIdx.x / WARP] = through;
    __syncthreads();
    u32 sum = through - value;
    FOR_SOME(warp, THREADS / WARP, threadIdx.x / WARP) sum += warp_totals[warp];
    __syncthreads();
    return sum;
}

// Finds the warp's lanes that have this digit. `__match_any_sync` takes longer, the more digits there are.
INLINE u32 lanes_with(u32 digit) {
    u32 lanes = 0xFFFFFFFFu;
    FOR_LANES(bit, 8, 0) {
        const u32 have_it = __ballot_sync(0xFFFFFFFFu, digit >> bit & 1);
        lanes &= digit >> bit & 1 ? have_it : ~have_it;
    }
    return lanes;
}

// Each warp ranks a consecutive part of the tile, 32 keys at a time, which keeps equal keys in their order. The tile is
// put in order in shared memory first, so that neighbouring threads write to neighbouring slots.
KERNEL(4) optgen_scatter(const Step step, const Launch launch) {
    const Sorter sorter(step, launch);
    if (sorter.block >= sorter.tiles) return;
    constexpr int WARPS = THREADS / WARP, ROUNDS = SORT_TILE / THREADS;
    __shared__ u32 starts[WARPS][DIGITS], moves[DIGITS], ordered_keys[SORT_TILE], ordered_values[SORT_TILE];
    const Tensor& tensor = sorter.batch.tensor;
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    const i64 first = sorter.block * SORT_TILE;
    const int count = int(minimum<i64>(sorter.batch.count - first, SORT_TILE));

    u32 keys[ROUNDS], values[ROUNDS] = {}, ranks[ROUNDS];
    const auto place = [&](int round) { return (warp * ROUNDS + round) * WARP + lane; };
    FOR_LANES(round, ROUNDS, 0) keys[round] = place(round) < count ? sorter.key(first + place(round)) : 0xFFFFFFFFu;
    FOR_LANES(round, ROUNDS, 0) if (place(round) < count) values[round] = sorter.value(first + place(round));
    FOR_LANES(other, WARPS, 0) starts[other][threadIdx.x] = 0;
    const u32 first_slot = sorter.count(threadIdx.x, sorter.block) + sum_before(tensor.counts[threadIdx.x]);

    FOR_LANES(round, ROUNDS, 0) {
        u32& seen = starts[warp][sorter.digit(keys[round])];
        const u32 peers = lanes_with(sorter.digit(keys[round]));
        ranks[round] = seen + __popc(peers & ((1u << lane) - 1));
        __syncwarp();
        if (peers >> lane == 1) seen = ranks[round] + 1;
        __syncwarp();
    }
    __syncthreads();

    u32 total = 0;
    FOR_LANES(other, WARPS, 0) total += starts[other][threadIdx.x];
    u32 start = sum_before(total);
    moves[threadIdx.x] = first_slot - start;
    FOR_LANES(other, WARPS, 0) {
        const u32 own = starts[other][threadIdx.x];
        starts[other][threadIdx.x] = start;
        start += own;
    }
    __syncthreads();

    FOR_LANES(round, ROUNDS, 0) {
        const u32 rank = starts[warp][sorter.digit(keys[round])] + ranks[round];
        ordered_keys[rank] = keys[round], ordered_values[rank] = values[round];
    }
    __syncthreads();

    u32 *const target_keys = tensor.keys[sorter.target], *const target_values = tensor.order[sorter.target];
    for (int rank = threadIdx.x; rank < count; rank += THREADS) {
        const u32 slot = rank + moves[sorter.digit(ordered_keys[rank])];
        target_keys[slot] = ordered_keys[rank], target_values[slot] = ordered_values[rank];
    }
}
