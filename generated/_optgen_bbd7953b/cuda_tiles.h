[[maybe_unused]] constexpr int RUN_ROWS = 32;  // A float32 total never covers more rows than these.

// A team of up to a warp's threads goes down a tile. It shuffles to fold a row, and folds columns in registers. Where
// rows are not whole vectors, the members take the columns in turn, so that the team still reads neighbouring ones.
template <bool FAST, class Pass>
INLINE void sweep_tiles(const Pass& pass, const Tensor& tensor, void* const* arrays, i64 chunk, Totals<Pass>& totals) {
    const int team = int(tensor.tile_columns) / Pass::WIDTH, member = threadIdx.x & (team - 1);
    const int step = FAST || tensor.columns % Pass::WIDTH == 0 ? 1 : team;
    const i64 end = minimum((chunk + 1) * tensor.tiles_per_chunk, tile_count(tensor));
    int run_rows = 0;  // A total for the whole tensor runs on from tile to tile.
    for (i64 number = chunk * tensor.tiles_per_chunk + threadIdx.x / team; number < end; number += THREADS / team) {
        const Tile tile = tile_at(tensor, number);
        const i64 column = tile.first_column + member * (step == 1 ? Pass::WIDTH : 1);
        const int left = int(minimum<i64>(tensor.columns - column, WARP * Pass::WIDTH)), rows = int(tile.end_row - tile.first_row);
        const int count = left <= 0 ? 0 : FAST ? Pass::WIDTH : minimum((left + step - 1) / step, Pass::WIDTH);
        const auto columns = [&](int k, int lane) -> double& { return column_part(tensor, Pass::reduction(k), tile, column + lane * step); };
        totals.template reset<COLUMN>();
        totals.template reset<ROW>();
        if ((run_rows += rows) > RUN_ROWS) totals.end_run(), run_rows = rows;
#pragma unroll 1
        for (int done = 0; done < rows; done += ROUNDS<FAST, Pass>) {
            if (done && done % RUN_ROWS == 0) {
                FOR_REDUCTIONS(k, COLUMN) if (totals.may_need_wide(k)) totals.end_columns(k, count, columns);
                totals.end_run();
            }
            const i64 row = tile.first_row + done;
            const auto locate = [&](int round) {
                return place_at<Pass, FAST>(tensor, arrays, tile, row + round, column, done + round < rows ? count : 0, step);
            };
            visit<FAST>(pass, tensor, arrays, totals, locate, columns, [&](int round) {
                FOR_REDUCTIONS(k, ROW) {
                    const double part = totals.result(k, team);
                    if (member == 0 && done + round < rows) row_part(tensor, Pass::reduction(k), tile, row + round) = part;
                }
                totals.template reset<ROW>();
            });
        }
        FOR_REDUCTIONS(k, COLUMN) totals.end_columns(k, count, columns);
    }
}

template <class Pass> INLINE void fold_chunk(const Step& step, Tensor& tensor, void* const* arrays, i64 chunk) {
    const i64 first = first_item(tensor, Pass::LEVEL, chunk), end = first_item(tensor, Pass::LEVEL, chunk + 1);
    fold_items<Pass>(step, tensor, arrays, first + threadIdx.x, end, THREADS);
}

INLINE void end_link() { __syncthreads(); }

// optgen replaces this file only while it is unedited: fe1d749745fa2940
