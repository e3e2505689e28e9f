// ---- Tiles: the rectangles that a pass with rows or columns goes through

struct Tile {
    i64 matrix, down, across;  // `down` and `across` number the partial results of its columns and of its rows
    i64 first_row, end_row, first_column;
};

INLINE i64 tile_count(const Tensor& tensor) { return tensor.batch * tensor.row_tiles * tensor.column_tiles; }

INLINE Tile tile_at(const Tensor& tensor, i64 number) {
    const i64 band = number / tensor.column_tiles, matrix = band / tensor.row_tiles;
    const i64 down = band - matrix * tensor.row_tiles, across = number - band * tensor.column_tiles;
    const i64 first_row = down * tensor.tile_rows;
    return {matrix, down, across, first_row, minimum(first_row + tensor.tile_rows, tensor.rows), across * tensor.tile_columns};
}

INLINE double& row_part(const Tensor& tensor, Reduction reduction, const Tile& tile, i64 row) {
    return parts_of(tensor, reduction, tile.matrix, row)[tile.across];
}
INLINE double& column_part(const Tensor& tensor, Reduction reduction, const Tile& tile, i64 column) {
    return parts_of(tensor, reduction, tile.matrix, column)[tile.down];
}

// Counts a level's values in the chunks before this one. Each chunk must hold its own values whole.
INLINE i64 first_item(const Tensor& tensor, Level level, i64 chunk) {
    if (chunk * tensor.tiles_per_chunk >= tile_count(tensor)) return item_count(tensor, level);
    const Tile tile = tile_at(tensor, chunk * tensor.tiles_per_chunk);
    return tile.matrix * items_per_matrix(tensor, level) + tile.first_row;
}

template <class Pass, bool FAST = false>
INLINE Place place_at(const Tensor& tensor, void* const* arrays, const Tile& tile, i64 row, i64 column, int count, int step = 1) {
    const i64 line = tile.matrix * tensor.rows + row;
    Place at = {line * tensor.columns + column, count, step, tile.matrix, line, tile.matrix * tensor.columns + column};
#if OPTGEN_SPARSE
    if (Pass::ACCESS != DENSE && count) find_gradient<Pass>(Batch(tensor, arrays, FAST), at);
#endif
    return at;
}

// optgen replaces this file only while it is unedited: 7988ca667bfc1595
