// ---- Summing the gradients of repeated ids
//
// The first pass that needs a row's sum makes it, while it waits for memory to deliver the rows ahead.

// Adds up `count` columns of the gradients in these slots, at most STRIP. This is one round on CUDA.
template <class Pass, int STRIP> INLINE void sum_few(const Batch& batch, i64 first, i64 end, i64 column, int count, typename Pass::real* sum) {
    using real = typename Pass::real;
    real total[STRIP] = {};
    for (i64 slot = first; slot < end; ++slot) {
        if (!batch.bag_count() && slot + FAN < batch.count) prefetch(batch.given<Pass>(slot + FAN) + column, count);
        const auto* const row = batch.given<Pass>(slot) + column;
        const real weight = batch.weight<real, typename Pass::Gradient>(slot);
        FOR_LANES(lane, STRIP, count) total[lane] += weight * decode<real>(row[lane]);
    }
    FOR_LANES(lane, STRIP, count) sum[lane] = total[lane];
}

// Sums the gradients in these slots, in strips of columns that fit the registers.
template <class Pass> INLINE void sum_strips(const Batch& batch, i64 first, i64 end, i64 column, int count, typename Pass::real* sum) {
    int done = 0;
    for (; done + 64 <= count; done += 64) sum_few<Pass, 64>(batch, first, end, column + done, 64, sum + done);
    for (; done + 16 <= count; done += 16) sum_few<Pass, 16>(batch, first, end, column + done, 16, sum + done);
    if (done < count) sum_few<Pass, 16>(batch, first, end, column + done, count - done, sum + done);
}

// Sums a run of equal ids by the tree that rows.h describes, starting from its root.
template <class Pass> OUTLINE void sum_run(const Batch& batch, i64 first, i64 end, i64 column, int count, typename Pass::real* sum) {
    if (Pass::COLUMNS && Pass::COLUMNS <= Pass::WIDTH) count = Pass::COLUMNS;
    i64 span = 1;
    while ((first ^ (end - 1)) >= span * FAN) span *= FAN;
    if (span == 1) return sum_strips<Pass>(batch, first, end, column, count, sum);
    i64 next = (first | (span - 1)) + 1;
    for (sum_run<Pass>(batch, first, next, column, count, sum); next < end; next += span) {
        alignas(64) typename Pass::real part[Pass::WIDTH];
        sum_run<Pass>(batch, next, minimum(next + span, end), column, count, part);
        FOR_LANES(lane, 0, count) sum[lane] += part[lane];
    }
}

// Returns a thread's room for a chunk's sums. It is static, or GCC would have all modules in a process share it.
template <class real> static INLINE real* chunk_sums() {
    alignas(64) CHUNK_LOCAL real sums[LONGEST_WHOLE_ROW];
    return sums;
}

// Returns where a place's sum is kept. It lies `offset` elements into its chunk, and `own` has room for its lanes.
template <class Pass> INLINE typename Pass::real* sum_of(const Batch& batch, const Place& at, i64 offset, typename Pass::real* own) {
    using real = typename Pass::real;
    return Pass::SUMS == ELEMENT ? own : Pass::SUMS == ROW ? chunk_sums<real>() + offset : batch.sum<real>(at.slot) + at.column;
}

template <class Pass> INLINE void merge(const Batch& batch, const Place& at, typename Pass::real* sum) {
    i64 end = Pass::ACCESS == LAZY ? batch.head(at.row + 1) : at.slot + 2;
    while (Pass::ACCESS != LAZY && batch.continues(end)) ++end;
    // Most runs are short. Where the width is known, their code is little enough to save the call.
    if (Pass::COLUMNS && (at.slot ^ (end - 1)) < FAN) sum_strips<Pass>(batch, at.slot, end, at.column, at.count, sum);
    else sum_run<Pass>(batch, at.slot, end, at.column, at.count, sum);
}

// Asks the cache for the gradients that follow a run's first.
template <class Pass> INLINE void fetch_repeats(const Batch& batch, i64 row, i64 column, int count) {
    // Those of bags are seldom far away, so a loop of a length that nothing can predict would cost more than it saves.
    if (batch.bag_count()) return prefetch(batch.given<Pass>(batch.head(row + 1) - 1) + column, count);
    const i64 first = batch.head(row), end = minimum(batch.head(row + 1), first + FAN);
    for (i64 slot = first + 1; slot < end; ++slot) prefetch(batch.given<Pass>(slot) + column, count);
}
