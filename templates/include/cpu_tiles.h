// ---- The tiles of a pass with a sparse gradient

// Counts the rows that a pass has work for. The plan of a lazy pass has room for more.
template <bool IS_LAZY> INLINE i64 busy_rows(const Tensor& tensor, void* const* arrays) {
    return IS_LAZY ? Batch(tensor, arrays).runs() : tensor.batch * tensor.rows;
}

// Asks the cache for a row some way past this one, since the hardware cannot guess which that is.
template <class Pass> INLINE void fetch_ahead(const Pass& pass, const Batch& batch, const Tile& tile, i64 row, int lanes) {
    if (!batch.is_run(row += 4 + 1024 / (lanes + 16))) return;
    typename Pass::Inputs unused;
    Place at = place_at<Pass>(batch.tensor, batch.arrays, tile, row, tile.first_column, lanes);
    if (Pass::MERGES || Pass::SUMS != TENSOR) at.is_sum = false, at.gradient = batch.given<Pass>(at.slot) + at.column;
    pass.template load<true>(at, unused);
    if (Pass::MERGES) fetch_repeats<Pass>(batch, row, at.column, lanes);
}

// `first_row` is the first of those whose sums are kept together.
template <class Pass>
INLINE void sweep_tile(const Pass& pass, const Tensor& tensor, void* const* arrays, Tile tile, i64 first_row, Totals<Pass>& totals) {
    if (Pass::COLUMNS) tile.first_column = 0;
    const i64 width = Pass::COLUMNS ? Pass::COLUMNS : minimum(tensor.tile_columns, tensor.columns - tile.first_column);
    const int lanes = int(minimum<i64>(width, Pass::WIDTH));
    FOR_REDUCTIONS(k, COLUMN) {
        double* const columns = &column_part(tensor, Pass::reduction(k), tile, tile.first_column);
        FOR_LANES(lane, 0, width) columns[lane] = identity(Pass::reduction(k).combine);
    }
    const i64 end_row = minimum(tile.end_row, busy_rows<Pass::ACCESS >= LAZY>(tensor, arrays));
    for (i64 row = tile.first_row; row < end_row; ++row) {
        if constexpr (Pass::ACCESS >= LAZY) fetch_ahead(pass, Batch(tensor, arrays), tile, row, lanes);
        FOR_REDUCTIONS(k, ROW) totals.reset(k, lanes);
        for (i64 done = 0; done < width; done += Pass::WIDTH) {
            const i64 column = tile.first_column + done;
            const int count = int(minimum<i64>(width - done, Pass::WIDTH));
            Place at = place_at<Pass>(tensor, arrays, tile, row, column, count);
            alignas(64) typename Pass::real own[Pass::WIDTH];
            if (at.is_sum) {
                const Batch batch(tensor, arrays);
                const auto sum = sum_of<Pass>(batch, at, (row - first_row) * columns_of<Pass>(tensor) + column, own);
                if (Pass::MERGES) merge<Pass>(batch, at, sum);
                at.gradient = sum;
            }
            visit(pass, tensor, arrays, at, totals, [&](int k) { return &column_part(tensor, Pass::reduction(k), tile, column); });
        }
        FOR_REDUCTIONS(k, ROW) row_part(tensor, Pass::reduction(k), tile, row) = totals.result(k, lanes);
    }
}

template <class Pass>
INLINE void sweep_tiles(const Pass& pass, const Tensor& tensor, void* const* arrays, i64 chunk, Totals<Pass>& totals) {
    const i64 first_row = first_item(tensor, ROW, chunk), end = minimum((chunk + 1) * tensor.tiles_per_chunk, tile_count(tensor));
    bool has_work = first_row < busy_rows<Pass::ACCESS >= LAZY>(tensor, arrays);
    FOR_REDUCTIONS(k, COLUMN) has_work = true;
    for (i64 tile = chunk * tensor.tiles_per_chunk; has_work && tile < end; ++tile)
        sweep_tile(pass, tensor, arrays, tile_at(tensor, tile), first_row, totals);
}
