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

// Each warp ranks a consecutive part of the tile, 32 keys at a time, which keeps equal keys in their order.
KERNEL(4) optgen_scatter(const Step step, const Launch launch) {
    const Sorter sorter(step, launch);
    if (sorter.block >= sorter.tiles) return;
    constexpr int WARPS = THREADS / WARP, ROUNDS = SORT_TILE / THREADS;
    __shared__ u32 starts[WARPS][DIGITS], warp_totals[WARPS];
    const Tensor& tensor = sorter.batch.tensor;
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    const i64 first = sorter.block * SORT_TILE + warp * ROUNDS * WARP + lane;
    const auto exists = [&](int round) { return first + round * WARP < sorter.batch.count; };

    u32 keys[ROUNDS], ranks[ROUNDS];
    FOR_LANES(round, ROUNDS, 0) keys[round] = exists(round) ? sorter.key(first + round * WARP) : 0xFFFFFFFFu;
    FOR_LANES(other, WARPS, 0) starts[other][threadIdx.x] = 0;
    const u32 digit_total = tensor.counts[threadIdx.x], through = inclusive_scan(digit_total);
    if (lane == WARP - 1) warp_totals[warp] = through;
    __syncthreads();

    FOR_LANES(round, ROUNDS, 0) {
        u32& seen = starts[warp][sorter.digit(keys[round])];
        const u32 peers = __match_any_sync(0xFFFFFFFFu, sorter.digit(keys[round]));
        ranks[round] = seen + __popc(peers & ((1u << lane) - 1));
        __syncwarp();
        if (peers >> lane == 1) seen = ranks[round] + 1;
        __syncwarp();
    }
    __syncthreads();

    u32 start = through - digit_total + sorter.count(threadIdx.x, sorter.block);
    for (int other = 0; other < warp; ++other) start += warp_totals[other];
    FOR_LANES(other, WARPS, 0) {
        const u32 count = starts[other][threadIdx.x];
        starts[other][threadIdx.x] = start;
        start += count;
    }
    __syncthreads();

    FOR_LANES(round, ROUNDS, 0) if (exists(round)) {
        const i64 index = first + round * WARP;
        const u32 slot = starts[warp][sorter.digit(keys[round])] + ranks[round];
        tensor.keys[sorter.target][slot] = keys[round];
        tensor.order[sorter.target][slot] = sorter.shift ? tensor.order[1 - sorter.target][index] : sorter.carried(index);
    }
}

// optgen replaces this file only while it is unedited: 2d2d59ab2ebf9d42
