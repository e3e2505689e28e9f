// ---- One block of a pass

// Runs the rule on loaded elements, and adds their terms to the totals. After a wrong guess it has changed nothing,
// and returns false.
template <bool FAST, class Pass, class Columns>
INLINE bool update(const Pass& pass, const Place& at, typename Pass::Inputs& in, Totals<Pass>& totals, Columns columns) {
    typename Pass::real terms[SLOTS<Pass>][Pass::WIDTH];
    const auto add = [&](int k, int lane, typename Pass::real term) {
        terms[k][lane] = FAST || lane < at.count ? term : identity<typename Pass::real>(Pass::reduction(k).combine);
    };
    if constexpr (FAST && Pass::GUESSES) {
        if (!pass.template guess<FAST>(at, in, add)) return false;
    } else {
        pass.template compute<FAST>(at, in, add);
    }
    FOR_LANES(k, Pass::REDUCTIONS, 0) totals.add(k, terms[k], at.count, columns);
    return true;
}

// The general path is longer, so it is unrolled less.
template <bool FAST, class Pass> constexpr int ROUNDS = FAST ? Pass::UNROLL : (Pass::UNROLL + 1) / 2;

// Takes ROUNDS places at once: all their loads are in flight before the first is needed. Returns how many it has
// finished, which is fewer only after a wrong guess.
template <bool FAST, class Pass, class Locate, class Columns, class Finish>
INLINE int visit(const Pass& pass, const Tensor& tensor, void* const* arrays, Totals<Pass>& totals, Locate locate, Columns columns, Finish finish) {
    constexpr int COUNT = ROUNDS<FAST, Pass>;
    Place at[COUNT];
    typename Pass::Inputs in[COUNT];
    FOR_LANES(round, COUNT, 0) at[round] = locate(round);
    FOR_LANES(round, COUNT, 0) if (at[round].count) pass.template load<FAST>(at[round], in[round]);
    FOR_LANES(round, COUNT, 0) {
        while (at[round].count) {
            if (!update<FAST>(pass, at[round], in[round], totals, columns)) return round;
            if (Pass::ACCESS == REPEATED) totals.end_run();
            if (!next_occurrence<Pass>(tensor, arrays, at[round])) break;
            pass.template load<FAST>(at[round], in[round]);
        }
        finish(round);
    }
    return COUNT;
}

// Goes on from this offset into the chunk, and returns the one at which it has stopped.
template <bool FAST, class Pass> INLINE int sweep_flat(const Pass& pass, const Tensor& tensor, i64 chunk, int offset, Totals<Pass>& totals) {
    constexpr int SPAN = THREADS * Pass::WIDTH;
    const i64 first = chunk * Pass::CHUNK;
    const int length = int(minimum<i64>(tensor.columns - first, Pass::CHUNK));
    const auto no_columns = [&](int, int) -> double& { return *buffer<double>(tensor, 0); };  // A flat pass never calls this.
#pragma unroll 1
    for (; offset < length; offset += ROUNDS<FAST, Pass> * SPAN) {
        const auto locate = [&](int round) {
            const int start = offset + round * SPAN;
            return Place{first + u32(start), start >= length ? 0 : FAST ? Pass::WIDTH : minimum(length - start, Pass::WIDTH)};
        };
        const int done = visit<FAST>(pass, tensor, nullptr, totals, locate, no_columns, [](int) {});
        if (done < ROUNDS<FAST, Pass>) return offset + done * SPAN;
    }
    return offset;
}

// This is defined after these loops, which it calls.
template <bool FAST, class Pass> INLINE void sweep_tiles(const Pass&, const Tensor&, void* const*, i64, Totals<Pass>&);

template <class Pass> INLINE void sweep(const Step& step, const Tensor& tensor, void* const* arrays, i64 chunk) {
    const Pass pass{{{}, step, tensor, arrays}};
    Totals<Pass> totals;
    totals.template reset<TENSOR>();
    const bool is_whole = tensor.columns % Pass::WIDTH == 0 || (!Pass::IS_TILED && (chunk + 1) * Pass::CHUNK <= tensor.columns);
    bool is_fast = is_whole && pass.is_fast();
#if OPTGEN_SPARSE
    is_fast &= !arrays[WEIGHTS];
#endif
    if constexpr (Pass::IS_TILED) {
        if (is_fast) sweep_tiles<true>(pass, tensor, arrays, chunk, totals);
        else sweep_tiles<false>(pass, tensor, arrays, chunk, totals);
    } else {
        int offset = threadIdx.x * Pass::WIDTH;
        if (is_fast) offset = sweep_flat<true>(pass, tensor, chunk, offset, totals);
        if (!is_fast || Pass::GUESSES) sweep_flat<false>(pass, tensor, chunk, offset, totals);
    }
    FOR_REDUCTIONS(k, TENSOR) {
        const double part = combine_warps(Pass::reduction(k).combine, totals.result(k, WARP), 1);
        if (threadIdx.x == 0) parts_of(tensor, Pass::reduction(k), 0, 0)[chunk] = part;
    }
}

template <class Pass> INLINE void fold(const Step& step, Tensor& tensor, void* const* arrays, i64 chunk) {
    const int team = int(tensor.teams[Pass::LEVEL == TENSOR ? 0 : Pass::LEVEL]), per_block = THREADS / team;
    const i64 index = chunk * per_block + threadIdx.x % per_block;
    const bool exists = index < item_count(tensor, Pass::LEVEL);
    const Item item = exists ? item_at<Pass>(tensor, arrays, index) : Item{};
    double folded[SLOTS<Pass>];
    FOR_REDUCTIONS(k, Pass::LEVEL) {
        const Reduction reduction = Pass::reduction(k);
        folded[k] = exists ? fold_parts(tensor, reduction, item, threadIdx.x / per_block, team) : identity(reduction.combine);
        if (team > 1) folded[k] = combine_block(reduction.combine, folded[k], per_block);
    }
    if (threadIdx.x < per_block && exists) Pass::compute(step, tensor, arrays, item, folded);
}

template <class Pass> INLINE void fold_model(const Step& step) {
    double folded[SLOTS<Pass>];
    FOR_REDUCTIONS(k, MODEL) {
        const Combine how = Pass::reduction(k).combine;
        folded[k] = identity(how);
        for (i64 index = threadIdx.x; index < step.tensor_count; index += THREADS)
            if (step.arrays[index * ARRAYS]) folded[k] = combine(how, folded[k], Pass::share(step, step.tensors[index], k));
        folded[k] = combine_block(how, folded[k], 1);
    }
    if (threadIdx.x == 0) Pass::compute(step, folded);
}

template <Level LEVEL> INLINE i64 find_owner(const Step& step, i64 chunk) {
    return LEVEL == ELEMENT ? step.owners[chunk] : owner_of(step, LEVEL, chunk);
}

// optgen replaces this file only while it is unedited: bb599bd85f5cd988
