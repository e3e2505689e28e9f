// ---- One chunk of a pass

// A running total for each lane, so that the order of additions does not depend on the machine's vectors.
template <class Pass> struct Totals {
    alignas(64) double of[SLOTS<Pass>][Pass::WIDTH + 8];  // The spare ones keep each from lying a whole page after the last.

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
INLINE void visit(const Pass& pass, const Tensor& tensor, void* const* arrays, Place at, Totals<Pass>& totals, Columns columns, typename Pass::Inputs& in) {
    double* kept[SLOTS<Pass>];
    _Pragma("GCC unroll 16") for (int k = 0; k < Pass::REDUCTIONS; ++k) kept[k] = Pass::reduction(k).level == COLUMN ? columns(k) : totals.of[k];
    const auto add = [&](int k, int lane, double term) {
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)  // The square of a float is exact in a double, so fusing changes no bit.
        if (sizeof(typename Pass::real) == 4 && Pass::reduction(k).squares) return void(kept[k][lane] = __builtin_fma(term, term, kept[k][lane]));
#endif
        kept[k][lane] = accumulate(Pass::reduction(k), kept[k][lane], term);
    };
    if constexpr (Pass::ACCESS == DENSE) {
        // The arithmetic would keep the core from running far enough ahead by itself. A whole page on, the lines evict one another.
        typename Pass::Inputs unused;
        Place ahead = at;
        ahead.index += 3072 / sizeof(typename Pass::real);
        if (!Pass::IS_TILED) ahead.count = Pass::WIDTH;  // Known, it leaves no loop.
        if (ahead.index + ahead.count <= tensor.batch * tensor.rows * tensor.columns) pass.template load<true>(ahead, unused);
    }
    do {
        pass.template load<false>(at, in);
        if constexpr (Pass::GUESSES) {
            if (pass.template guess<false>(at, in, add)) continue;
        }
        pass.template compute<false>(at, in, add);
    } while (next_occurrence<Pass>(tensor, arrays, at));
}

template <class Pass, class Columns>
INLINE void visit(const Pass& pass, const Tensor& tensor, void* const* arrays, Place at, Totals<Pass>& totals, Columns columns) {
    typename Pass::Inputs in;
    visit(pass, tensor, arrays, at, totals, columns, in);
}

// `tile` is the first of `patch.matrices` tiles. If there are several, each is a whole matrix.
template <class Pass> INLINE void sweep_tile_patches(const Pass& pass, const Tensor& tensor, const Tile& tile, Patch patch, Totals<Pass>& totals) {
    const i64 width = minimum(tensor.tile_columns, tensor.columns - tile.first_column), end_column = tile.first_column + width;
    // Where a patch has whole rows, a lane stays in one column, and so can keep that column's total.
    const bool has_whole_rows = patch.columns == tensor.columns;
    const auto column_totals = [&](int k, i64 column) { return has_whole_rows ? totals.of[k] : &column_part(tensor, Pass::reduction(k), tile, column); };
    FOR_REDUCTIONS(k, COLUMN) {
        double* const first = column_totals(k, tile.first_column);
        FOR_LANES(lane, 0, has_whole_rows ? patch.size() + COLUMNS_AT_ONCE : width) first[lane] = identity(Pass::reduction(k).combine);
    }
    for (i64 row = tile.first_row; row < tile.end_row; row += patch.rows) {
        const int rows = int(minimum<i64>(tile.end_row - row, patch.rows));
        FOR_REDUCTIONS(k, ROW) totals.reset(k, patch.size());
        typename Pass::Inputs in;
        for (i64 column = tile.first_column; column < end_column; column += patch.columns) {
            const Patch own = {patch.matrices, rows, int(minimum<i64>(end_column - column, patch.columns))};
            Place at = place_at<Pass>(tensor, nullptr, tile, row, column, own.size());
            at.patch = own, at.continues_row = column > tile.first_column;
            visit(pass, tensor, nullptr, at, totals, [&](int k) { return column_totals(k, column); }, in);
        }
        FOR_REDUCTIONS(k, ROW)
            total_rows(Pass::reduction(k).combine, &row_part(tensor, Pass::reduction(k), tile, row), totals.of[k], patch.matrices * rows, patch.columns);
    }
    FOR_REDUCTIONS(k, COLUMN)
        if (has_whole_rows) total_columns<Pass::WIDTH>(Pass::reduction(k).combine, &column_part(tensor, Pass::reduction(k), tile, 0), totals.of[k], patch);
}

template <class Pass> INLINE void sweep_patches(const Pass& pass, const Tensor& tensor, i64 chunk, Totals<Pass>& totals) {
    const i64 end = minimum((chunk + 1) * tensor.tiles_per_chunk, tile_count(tensor));
    Patch patch = patch_of(tensor, Pass::WIDTH);
    for (i64 tile = chunk * tensor.tiles_per_chunk; tile < end; tile += patch.matrices) {
        patch.matrices = int(minimum<i64>(end - tile, patch.matrices));
        sweep_tile_patches(pass, tensor, tile_at(tensor, tile), patch, totals);
    }
}

template <class Pass> INLINE void sweep_flat(const Pass& pass, const Tensor& tensor, i64 chunk, Totals<Pass>& totals) {
    const i64 end = minimum((chunk + 1) * Pass::CHUNK, tensor.columns);
    for (i64 index = chunk * Pass::CHUNK; index < end; index += Pass::WIDTH)
        visit(pass, tensor, nullptr, {index, int(minimum<i64>(end - index, Pass::WIDTH))}, totals, [](int) { return nullptr; });
}

template <class Pass> FLATTENED void sweep(const Step& step, const Tensor& tensor, void* const* arrays, i64 chunk) {
    const Pass pass{{{}, step, tensor, arrays}};
    constexpr bool HAS_PATCHES = Pass::IS_TILED && Pass::ACCESS == DENSE;
    const int lanes = HAS_PATCHES ? patch_of(tensor, Pass::WIDTH).size() : int(minimum<i64>(tensor.columns, Pass::WIDTH));
    Totals<Pass> totals;
    FOR_REDUCTIONS(k, TENSOR) totals.reset(k, lanes);
    if constexpr (HAS_PATCHES) sweep_patches(pass, tensor, chunk, totals);
    else if constexpr (Pass::IS_TILED) sweep_tiles(pass, tensor, arrays, chunk, totals);
    else sweep_flat(pass, tensor, chunk, totals);
    FOR_REDUCTIONS(k, TENSOR) parts_of(tensor, Pass::reduction(k), 0, 0)[chunk] = totals.result(k, lanes);
}

INLINE void end_link() {}

template <Level LEVEL> INLINE i64 find_owner(const Step& step, i64 chunk) { return owner_of(step, LEVEL, chunk); }

// optgen replaces this file only while it is unedited: 3980fec9b86e1ae1
