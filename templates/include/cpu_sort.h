// ---- Sorting sparse ids

// Finds the row of values that belongs to each id. Even with bad offsets every id gets some bag.
inline void find_sources(const Batch& batch, u32* order) {
    constexpr int SHORT = 8;
    const i64 bags = batch.bag_count(), count = batch.count, length = bags ? count / bags : 0;
    u32* const sources = batch.weights ? batch.tensor.sources : order;
    if (!bags || batch.weights) for (i64 index = 0; index < count; ++index) order[index] = u32(index);
    for (i64 bag = 0, start = 0; bag < bags; ++bag) {
        const i64 end = bag + 1 == bags ? count : batch.arrays[OFFSETS] ? minimum(batch.offset(bag + 1), count) : start + length;
        // A short bag takes one store, whatever its length. The next bags write over what is too much.
        const i64 written = start + SHORT <= count ? SHORT : 0;
        if (written) for (int lane = 0; lane < SHORT; ++lane) sources[start + lane] = u32(bag);
        for (i64 index = start + written; index < end; ++index) sources[index] = u32(bag);
        start = maximum(start, end);
    }
}

// Copies the ids to `keys`. The first loop has no branch, and is all that a batch without padding or bad ids needs.
template <class Id> inline void read_ids(const Step& step, const Batch& batch, u32* keys) {
    const Id* const ids = (const Id*)batch.arrays[IDS];
    const i64 count = batch.count, rows = batch.tensor.table_rows;
    u32 has_others = 0;
    for (i64 index = 0; index < count; ++index) keys[index] = u32(ids[index]), has_others |= u64(i64(ids[index])) >= u64(rows);
    for (i64 index = 0; has_others && index < count; ++index) keys[index] = checked_id(step, batch, index);
}

// A stable radix sort, from the lowest digit up. Each round also counts the next one's digits.
inline void sort_ids(const Step& step, const Batch& batch) {
    const Tensor& tensor = batch.tensor;
    const i64 count = batch.count;
    const int bits = 64 - __builtin_clzll(u64(tensor.table_rows) | 1), widest = count < 1024 ? 8 : 12;
    const int rounds = (bits + widest - 1) / widest, digit_bits = (bits + rounds - 1) / rounds;
    const u32 mask = (1u << digit_bits) - 1;
    u32* const given = tensor.keys[rounds % 2];
    (tensor.id_bytes == 8 ? read_ids<i64> : read_ids<int>)(step, batch, given);
    find_sources(batch, tensor.order[rounds % 2]);
    u32 counts[1 << 12], next[1 << 12];
    for (u32 digit = 0; digit <= mask; ++digit) counts[digit] = 0;
    for (i64 index = 0; index < count; ++index) ++counts[given[index] & mask];
    for (int round = 0, shift = 0; round < rounds; ++round, shift += digit_bits) {
        const int from = (rounds - round) % 2;
        const u32 *const keys = tensor.keys[from], *const order = tensor.order[from];
        u32 *const new_keys = tensor.keys[1 - from], *const new_order = tensor.order[1 - from];
        for (u32 digit = 0, total = 0; digit <= mask; ++digit) next[digit] = total, total += counts[digit], counts[digit] = 0;
        for (i64 index = 0; index < count; ++index) {
            const u32 key = keys[index], slot = next[key >> shift & mask]++;
            new_keys[slot] = key, new_order[slot] = order[index];
            if (round + 1 < rounds) ++counts[key >> (shift + digit_bits) & mask];
            // The hardware cannot follow so many runs of stores, and would wait at each new line.
            __builtin_prefetch(new_keys + slot + 16, 1), __builtin_prefetch(new_order + slot + 16, 1);
        }
    }
}

// Lists where each run of equal ids starts. It has no branch on the ids, which nothing could predict.
inline void list_runs(const Batch batch) {
    const i64 end = batch.lower_bound(0, batch.count, batch.tensor.table_rows);
    u32* const heads = batch.heads();
    i64 runs = end > 0;
    heads[0] = 0;
    for (i64 slot = 1; slot < end; ++slot) heads[runs] = u32(slot), runs += batch.key(slot) != batch.key(slot - 1);
    heads[runs] = u32(end), batch.runs() = u32(runs);
    for (i64 row = 0; row < runs; ++row) batch.run_key(row) = batch.key(heads[row]), batch.run_source(row) = batch.source(heads[row]);
}

// Checks, sorts and indexes one tensor's ids. Each tensor has one block of the launch.
inline void prepare_rows(const Step& step, const Launch& launch, i64 block) {
    const i64 index = launch.first + block;
    const Batch batch(step.tensors[index], step.arrays + index * ARRAYS);
    if (!batch.values || !batch.tensor.id_bytes) return;
    check_offsets(step, batch, 0, 1);
    sort_ids(step, batch);
    list_runs(batch);
    for (i64 entry = 0, slot = 0; has_entry(batch.tensor, entry); ++entry) {
        while (slot < batch.count && batch.key(slot) < entry * DIRECTORY_ROWS) ++slot;
        batch.tensor.directory[entry] = u32(slot);
    }
}
