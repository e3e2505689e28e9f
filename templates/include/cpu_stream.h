// ---- A lazy pass that reduces nothing but rows
//
// Such a pass waits on memory, so its links take turns on a few rows at a time. All that they compute then overlaps
// the fetching of the rows ahead.

template <class First, class... Rest> struct Stream : Work {
    static constexpr bool IS_STREAM = true;
    static constexpr int VARIANT = First::VARIANT;

    // Asks for the start of each row in one tight loop, in which the hardware can look up many pages at once.
    template <class Link> static INLINE void touch(const Step& step, const Tensor& tensor, void* const* arrays, i64 first, i64 end) {
        const Batch batch(tensor, arrays);
        if constexpr (Link::LEVEL == ELEMENT) {
            const Link link{{{}, step, tensor, arrays}};
            for (i64 row = first; row < end; ++row) {
                typename Link::Inputs unused;
                Place at = {batch.key(batch.head(row)) * columns_of<Link>(tensor), 1};
                at.gradient = batch.given<Link>(batch.head(row));
                link.template load<true>(at, unused);
            }
        } else {
            for (i64 row = first; row < end; ++row) Link::fetch(tensor, batch.key(batch.head(row)));
        }
    }

    // On the tiles from this one up to `end_across` in its band. Returns whether the next link runs.
    template <class Link> static INLINE bool take_turn(const Step& step, Tensor& tensor, void* const* arrays, Tile tile, i64 end_across) {
        if constexpr (Link::LEVEL == ELEMENT) {
            if (Link::is_skipped(step)) return false;
            const Link link{{{}, step, tensor, arrays}};
            Totals<Link> totals;
            for (; tile.across < end_across; ++tile.across) {
                tile.first_column = tile.across * tensor.tile_columns;
                sweep_tile(link, tensor, arrays, tile, tile.first_row, totals);
            }
        } else {
            fold_items<Link>(step, tensor, arrays, tile.first_row, tile.end_row, 1);
        }
        return true;
    }

    // A chain's chunk has whole bands of rows. That of a single sweep may start and end within a band.
    FLATTENED static void run(const Step& step, Tensor& tensor, void* const* arrays, i64 chunk) {
        const i64 across = First::COLUMNS ? 1 : tensor.column_tiles, height = tensor.tile_rows, runs = Batch(tensor, arrays).runs();
        const i64 first = chunk * tensor.tiles_per_chunk, end = first + tensor.tiles_per_chunk;
        const i64 first_row = first / across * height, end_row = minimum((end + across - 1) / across * height, runs);
        (touch<First>(step, tensor, arrays, first_row, end_row), ..., touch<Rest>(step, tensor, arrays, first_row, end_row));
        for (i64 row = first_row, band = first / across; row < end_row; row += height, ++band) {
            const Tile tile = {0, band, First::COLUMNS ? 0 : maximum<i64>(first - band * across, 0), row, minimum(row + height, runs)};
            const i64 last = First::COLUMNS ? 1 : minimum(end - band * across, across);
            (void)(take_turn<First>(step, tensor, arrays, tile, last) && ... && take_turn<Rest>(step, tensor, arrays, tile, last));
        }
    }
};
