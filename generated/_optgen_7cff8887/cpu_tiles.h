template <class Pass> INLINE void sweep_tile(const Pass& pass, const Tensor& tensor, void* const* arrays, Tile tile, Totals<Pass>& totals) {
    const i64 width = minimum(tensor.tile_columns, tensor.columns - tile.first_column);
    const int lanes = int(minimum<i64>(width, Pass::WIDTH));
    FOR_REDUCTIONS(k, COLUMN) {
        double* const columns = &column_part(tensor, Pass::reduction(k), tile, tile.first_column);
        FOR_LANES(lane, 0, width) columns[lane] = identity(Pass::reduction(k).combine);
    }
    for (i64 row = tile.first_row; row < tile.end_row; ++row) {
        if (Pass::ACCESS >= LAZY) {  // the hardware cannot guess which rows come next
            typename Pass::Inputs unused;
            const Place ahead = place_at<Pass>(tensor, arrays, tile, row + 1 + 256 / (lanes + 32), tile.first_column, lanes);
            if (ahead.count) pass.template load<true>(ahead, unused);
        }
        FOR_REDUCTIONS(k, ROW) totals.reset(k, lanes);
        for (i64 done = 0; done < width; done += Pass::WIDTH) {
            const i64 column = tile.first_column + done;
            const Place at = place_at<Pass>(tensor, arrays, tile, row, column, int(minimum<i64>(width - done, Pass::WIDTH)));
            if (!at.count) break;
            visit(pass, tensor, arrays, at, totals, [&](int k) { return &column_part(tensor, Pass::reduction(k), tile, column); });
        }
        FOR_REDUCTIONS(k, ROW) row_part(tensor, Pass::reduction(k), tile, row) = totals.result(k, lanes);
    }
}

template <class Pass>
INLINE void sweep_tiles(const Pass& pass, const Tensor& tensor, void* const* arrays, i64 chunk, Totals<Pass>& totals) {
    const i64 end = minimum((chunk + 1) * tensor.tiles_per_chunk, tile_count(tensor));
    for (i64 tile = chunk * tensor.tiles_per_chunk; tile < end; ++tile) sweep_tile(pass, tensor, arrays, tile_at(tensor, tile), totals);
}

template <class Pass> FLATTENED void fold_chunk(const Step& step, Tensor& tensor, void* const* arrays, i64 chunk) {
    fold_items<Pass>(step, tensor, arrays, first_item(tensor, Pass::LEVEL, chunk), first_item(tensor, Pass::LEVEL, chunk + 1), 1);
}

INLINE void end_link() {}

// optgen replaces this file only while it is unedited: 9b5b6bcfc20b4624
