// ---- One chunk of a pass

// A running total for each lane, so that the order of additions does not depend on the machine's vectors.
template <class Pass> struct Totals {
    alignas(64) double of[SLOTS<Pass>][Pass::WIDTH];

    INLINE void reset(int k, int lanes) { FOR_LANES(lane, 0, lanes) of[k][lane] = identity(Pass::reduction(k).combine); }

    INLINE double result(int k, int lanes) {
        const Combine how = Pass::reduction(k).combine;
#pragma GCC unroll 8  // so that nothing is left of the loops where `lanes` is known
        for (int most = Pass::WIDTH; most > 8; most /= 2) {
            const int half = lanes > 8 ? lanes / 2 : 0;
            FOR_LANES(lane, 0, half) of[k][lane] = combine(how, of[k][lane], of[k][lanes - half + lane]);
            lanes -= half;
        }
        double total = identity(how);
        FOR_SOME(lane, 8, lanes) total = combine(how, total, of[k][lane]);
        return total;
    }
};

// `columns(k)` is where a reduction per column keeps the totals of these lanes.
template <class Pass, class Columns>
INLINE void visit(const Pass& pass, const Tensor& tensor, void* const* arrays, Place at, Totals<Pass>& totals, Columns columns) {
    double* kept[SLOTS<Pass>];
    _Pragma("GCC unroll 16") for (int k = 0; k < Pass::REDUCTIONS; ++k) kept[k] = Pass::reduction(k).level == COLUMN ? columns(k) : totals.of[k];
    const auto add = [&](int k, int lane, double term) { kept[k][lane] = accumulate(Pass::reduction(k), kept[k][lane], term); };
    if constexpr (Pass::ACCESS == DENSE) {
        // The arithmetic would keep the core from running far enough ahead by itself. A whole page on, the lines evict one another.
        typename Pass::Inputs unused;
        Place ahead = at;
        ahead.index += 3072 / sizeof(typename Pass::real);
        if (ahead.index + ahead.count <= tensor.batch * tensor.rows * tensor.columns) pass.template load<true>(ahead, unused);
    }
    do {
        typename Pass::Inputs in;
        pass.template load<false>(at, in);
        if constexpr (Pass::GUESSES) {
            if (pass.template guess<false>(at, in, add)) continue;
        }
        pass.template compute<false>(at, in, add);
    } while (next_occurrence<Pass>(tensor, arrays, at));
}

template <class Pass> INLINE void sweep_flat(const Pass& pass, const Tensor& tensor, i64 chunk, Totals<Pass>& totals) {
    const i64 end = minimum((chunk + 1) * Pass::CHUNK, tensor.columns);
    for (i64 index = chunk * Pass::CHUNK; index < end; index += Pass::WIDTH)
        visit(pass, tensor, nullptr, {index, int(minimum<i64>(end - index, Pass::WIDTH))}, totals, [](int) { return nullptr; });
}

template <class Pass> FLATTENED void sweep(const Step& step, const Tensor& tensor, void* const* arrays, i64 chunk) {
    const Pass pass{{{}, step, tensor, arrays}};
    const int lanes = int(minimum<i64>(tensor.columns, Pass::WIDTH));
    Totals<Pass> totals;
    FOR_REDUCTIONS(k, TENSOR) totals.reset(k, lanes);
    if constexpr (Pass::IS_TILED) sweep_tiles(pass, tensor, arrays, chunk, totals);
    else sweep_flat(pass, tensor, chunk, totals);
    FOR_REDUCTIONS(k, TENSOR) parts_of(tensor, Pass::reduction(k), 0, 0)[chunk] = totals.result(k, lanes);
}

template <class Pass> FLATTENED void fold(const Step& step, Tensor& tensor, void* const* arrays, i64 chunk) {
    const i64 items = item_count(tensor, Pass::LEVEL), end = minimum((chunk + 1) * CPU_FOLD_ITEMS, items);
    fold_items<Pass>(step, tensor, arrays, chunk * CPU_FOLD_ITEMS, end, 1);
}

template <class Pass> void fold_model(const Step& step) {
    double folded[SLOTS<Pass>];
    FOR_REDUCTIONS(k, MODEL) {
        folded[k] = identity(Pass::reduction(k).combine);
        for (i64 index = 0; index < step.tensor_count; ++index)
            if (step.arrays[index * ARRAYS])
                folded[k] = combine(Pass::reduction(k).combine, folded[k], Pass::share(step, step.tensors[index], k));
    }
    Pass::compute(step, folded);
}

template <Level LEVEL> INLINE i64 find_owner(const Step& step, i64 chunk) { return owner_of(step, LEVEL, chunk); }

// optgen replaces this file only while it is unedited: b074bed29ebfd700
