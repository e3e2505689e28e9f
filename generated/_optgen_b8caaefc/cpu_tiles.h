// How many of a pass's rows there is work for. The plan has room for more in a lazy one.
template <bool IS_LAZY> INLINE i64 busy_rows(const Tensor& tensor, void* const* arrays) {
#if OPTGEN_SPARSE
    if (IS_LAZY) return Batch(tensor, arrays).runs();
#endif
    return tensor.batch * tensor.rows;
}

#if OPTGEN_SPARSE
// Asks the cache for a row some way past this one, since the hardware cannot guess which that is.
template <class Pass> INLINE void fetch_ahead(const Pass& pass, const Batch& batch, const Tile& tile, i64 row, int lanes) {
    if (!batch.is_run(row += 4 + 1024 / (lanes + 16))) return;
    typename Pass::Inputs unused;
    Place at = place_at<Pass>(batch.tensor, batch.arrays, tile, row, tile.first_column, lanes);
    if (Pass::MERGES || Pass::SUMS != TENSOR) at.is_sum = false, at.gradient = batch.given<Pass>(at.slot) + at.column;
    pass.template load<true>(at, unused);
    if (!Pass::MERGES || batch.bag_count()) return;  // A pooled gradient is small enough to stay in the cache.
    for (i64 slot = at.slot + 1; slot < minimum(batch.head(row + 1), at.slot + FAN); ++slot) prefetch(batch.given<Pass>(slot) + at.column, lanes);
}
#endif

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
#if OPTGEN_SPARSE
        if constexpr (Pass::ACCESS >= LAZY) fetch_ahead(pass, Batch(tensor, arrays), tile, row, lanes);
#endif
        FOR_REDUCTIONS(k, ROW) totals.reset(k, lanes);
        for (i64 done = 0; done < width; done += Pass::WIDTH) {
            const i64 column = tile.first_column + done;
            const int count = int(minimum<i64>(width - done, Pass::WIDTH));
            Place at = place_at<Pass>(tensor, arrays, tile, row, column, count);
#if OPTGEN_SPARSE
            alignas(64) typename Pass::real sum[Pass::WIDTH];
            if (at.is_sum) find_sum<Pass>(Batch(tensor, arrays), at, (row - first_row) * columns_of<Pass>(tensor) + column, sum);
#endif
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

template <class Pass> FLATTENED void fold_chunk(const Step& step, Tensor& tensor, void* const* arrays, i64 chunk) {
    fold_items<Pass>(step, tensor, arrays, first_item(tensor, Pass::LEVEL, chunk), first_item(tensor, Pass::LEVEL, chunk + 1), 1);
}

INLINE void end_link() {}

// optgen replaces this file only while it is unedited: ede82568d9e5229f
