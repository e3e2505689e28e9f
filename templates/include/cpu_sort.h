// ---- Sorting and summing sparse gradients

// A stable radix sort, from the lowest digit up.
inline void sort_ids(const Step& step, const Batch& batch) {
    const Tensor& tensor = batch.tensor;
    const int bits = 64 - __builtin_clzll(u64(tensor.table_rows) | 1), widest = batch.count < 2048 ? 8 : 12;
    const int rounds = (bits + widest - 1) / widest, digit_bits = (bits + rounds - 1) / rounds;
    const u32 mask = (1u << digit_bits) - 1;
    for (i64 index = 0; index < batch.count; ++index) {
        tensor.keys[rounds % 2][index] = checked_id(step, batch, index);
        tensor.order[rounds % 2][index] = u32(index);
    }
    for (int round = 0, shift = 0; round < rounds; ++round, shift += digit_bits) {
        const int from = (rounds - round) % 2;
        const u32 *const keys = tensor.keys[from], *const order = tensor.order[from];
        u32 next[1 << 12];
        for (u32 digit = 0; digit <= mask; ++digit) next[digit] = 0;
        for (i64 index = 0; index < batch.count; ++index) ++next[keys[index] >> shift & mask];
        for (u32 digit = 0, total = 0; digit <= mask; ++digit) total += next[digit], next[digit] = total - next[digit];
        for (i64 index = 0; index < batch.count; ++index) {
            const u32 slot = next[keys[index] >> shift & mask]++;
            tensor.keys[1 - from][slot] = keys[index], tensor.order[1 - from][slot] = order[index];
        }
    }
}

// One round, on `count` multiples of its stride.
template <class Gradient, class real> void merge(const Batch& batch, i64 first, int count, i64 stride, Gradient*, real* total) {
    const i64 columns = batch.tensor.columns;
    const auto add = [&](const auto* row, bool is_new) {
#pragma omp simd
        for (i64 column = 0; column < columns; ++column) total[column] = (is_new ? 0 : total[column]) + decode<real>(row[column]);
    };
    for (i64 multiple = first; multiple < first + count; ++multiple) {
        const Term term = term_at(batch, multiple, stride);
        if (!term.exists) continue;
        if (term.target >= 0) total = batch.sum<real>(term.target);
        if (stride > 1) add(batch.sum<real>(multiple * stride), false);
        else if (term.target >= 0) add(batch.given<Gradient>(multiple), true);
        else add(batch.given<Gradient>(multiple), false);
    }
}

// Each tensor has arguments[0] blocks. A block makes two rounds of merging, the first with the stride arguments[1].
inline void prepare_rows(const Step& step, const Launch& launch, i64 block) {
    constexpr int SORT = PASSES, SPAN = FAN * FAN;
    const i64 index = launch.first + block / launch.arguments[0], first = block % launch.arguments[0] * SPAN, stride = launch.arguments[1];
    const Batch batch(step.tensors[index], step.arrays + index * ARRAYS);
    if (launch.kernel == SORT) return sort_ids(step, batch);
    if (stride == 1) FOR_SOME(entry, SPAN, SPAN) fill_directory(batch, first + entry);
    with_types(batch.tensor, [&](auto... types) {
        merge(batch, first, SPAN, stride, types...);
        merge(batch, first / FAN, FAN, stride * FAN, types...);
    });
}
