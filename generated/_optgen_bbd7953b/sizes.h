// ---- How tensors are divided, and what sorting needs. This is optgen's plan/geometry.py and plan/sorting.py, printed.

inline i64 min(i64 a, i64 b) { return a < b ? a : b; }
inline i64 max(i64 a, i64 b) { return a > b ? a : b; }
inline i64 bit_length(i64 x) { return x ? 64 - __builtin_clzll(x) : 0; }

[[maybe_unused]] constexpr i64 MAX_IDS = 2147483647, MAX_TABLE_ROWS = 4294967295, ELEMENTS_PER_THREAD = 131072, BLOCK = 32;
[[maybe_unused]] constexpr i64 LARGEST_WHOLE_MATRIX = 32, LONGEST_WHOLE_ROW = 65536, THREADS = 256, CPU_FOLD_ITEMS = 2048;
[[maybe_unused]] constexpr i64 WARP = 32, CPU_TILE_COLUMNS = 16384, MOST_ROW_TILES = 256, LOCAL_VALUES = 768;
[[maybe_unused]] constexpr i64 SORT_TILE = 2048, DIRECTORY_ROWS = 32, MOST_JOINED_TILES = 32, MERGE_COLUMNS = 128;
[[maybe_unused]] constexpr i64 MOST_MERGE_BLOCKS = 65536;

inline i64 ceil_div(i64 a, i64 b) { return ((a + b) - 1) / b; }

inline i64 power_of_two(i64 at_least) { return i64(1) << bit_length(max(at_least - 1, 0)); }

inline i64 most_threads(i64 elements) { return max(elements / ELEMENTS_PER_THREAD, 1); }

inline bool fits_blocks(bool is_tiled, i64 slice_length, i64 columns) {
    return (slice_length % BLOCK) == 0 && (!is_tiled || (columns % BLOCK) == 0);
}

inline Level chunk_level_for(Access access, bool folds_columns, i64 batch, i64 rows, i64 columns) {
    if (rows == 0 || columns == 0) return ELEMENT;
    if (batch > 1 && max(rows, columns) <= LARGEST_WHOLE_MATRIX && access == DENSE) return MATRIX;
    return !folds_columns && columns <= LONGEST_WHOLE_ROW ? ROW : ELEMENT;
}

struct Walk {
    bool is_cuda;
    i64 width, chunk;
    bool is_tiled;
    bool folds_columns;
    Level chunk_level;
    bool has_patches;
};

struct Geometry {
    Walk walk;
    i64 batch, rows, columns, tile_rows, tile_columns, row_tiles, column_tiles, tiles_per_chunk;
    i64 items(Level level) const {
        if (level == TENSOR) return 1;
        return batch * (level == ROW ? rows : level == COLUMN ? columns : 1);
    }
    i64 parts(Level source, Level target) const {
        if (source != ELEMENT) return items(source) / max(items(target), 1);
        if (target == TENSOR) return chunks(source);
        return target == ROW ? column_tiles : row_tiles;
    }
    i64 team(Level level) const {
        if (level == TENSOR) return THREADS;
        i64 terms = level == MATRIX ? max(rows, columns) : parts(ELEMENT, level);
        return min(power_of_two(terms / 8), THREADS);
    }
    i64 chunks(Level level) const {
        if (level == ELEMENT) return ceil_div(batch * row_tiles * column_tiles, tiles_per_chunk);
        if (!walk.is_tiled) return 0;
        return ceil_div(items(level), walk.is_cuda ? THREADS / team(level) : CPU_FOLD_ITEMS);
    }
};

inline Geometry geometry_of(Walk walk, i64 batch, i64 rows, i64 columns) {
    if (!walk.is_tiled) {
        i64 size = batch * rows * columns;
        return Geometry{walk, 1, 1, size, 1, walk.chunk, 1, ceil_div(size, walk.chunk), 1};
    }
    i64 team = min(power_of_two(ceil_div(columns, walk.width)), WARP);
    i64 teams = walk.is_cuda ? THREADS / team : 1;
    i64 tile_columns = walk.is_cuda ? team * walk.width : min(max(columns, 1), CPU_TILE_COLUMNS);
    i64 tile_rows = walk.folds_columns || walk.chunk_level == MATRIX ? max(32, ceil_div(rows, MOST_ROW_TILES)) : 4;
    if (walk.has_patches) tile_rows = max(tile_rows, power_of_two(4 * walk.width / max(columns, 1)));
    if (walk.chunk_level == ROW) tile_rows = min(tile_rows, ceil_div(walk.chunk, max(columns, 1)));
    tile_rows = min(tile_rows, max(rows, 1));
    i64 tiles = teams * max(walk.chunk / (teams * tile_rows * tile_columns), 1);
    i64 across = ceil_div(columns, tile_columns);
    if (walk.chunk_level == ROW) {
        tiles = max(tiles / max(across, 1), 1) * max(across, 1);
    } else {
        if (walk.chunk_level == MATRIX) tiles = power_of_two(min(tiles, LOCAL_VALUES / max(rows, columns)) + 1) / 2;
    }
    return Geometry{walk, batch, rows, columns, tile_rows, tile_columns, ceil_div(rows, tile_rows), across, tiles};
}

struct SortBytes {
    i64 keys, order, sources, counts, directory, sums;
};

struct SortLaunch {
    const char* kernel;
    i64 blocks, second, third;
};

inline i64 capacity_for(i64 id_count) { return max(power_of_two(id_count), 256); }

inline bool has_room(i64 planned, i64 needed) { return needed <= planned && planned <= (4 * needed); }

inline SortBytes sort_bytes(bool is_cuda, Access access, i64 capacity, i64 table_rows, i64 row_bytes) {
    i64 counts = is_cuda ? 4 * THREADS * (1 + ceil_div(capacity, SORT_TILE)) : 4 * (capacity + 2);
    i64 directory = access == SCATTERED ? 4 * (ceil_div(table_rows, DIRECTORY_ROWS) + 1) : 0;
    i64 sums = access == REPEATED ? 0 : capacity * row_bytes;
    return SortBytes{4 * capacity, 4 * capacity, 4 * capacity, counts, directory, sums};
}

template <class Visit> void sort_launches(bool is_cuda, i64 capacity, i64 table_rows, Visit visit) {
    i64 tiles = max(ceil_div(capacity, SORT_TILE), 1);
    if (!is_cuda) {
        visit(SortLaunch{"sort", 1, 0, 0});
    } else {
        if (tiles <= MOST_JOINED_TILES) {
            visit(SortLaunch{"sort_tiles", tiles, 0, min(tiles - 1, 1)});
            visit(SortLaunch{"join_tiles", tiles > 1 ? ceil_div(capacity, THREADS) : 0, 0, 0});
        } else {
            i64 rounds = ceil_div(bit_length(max(table_rows, 1)), 8);
            for (i64 done = 0; done < rounds; ++done) {
                i64 source = (rounds - 1 - done) % 2;
                visit(SortLaunch{"count", tiles, 8 * done, source});
                visit(SortLaunch{"scan", WARP, 8 * done, source});
                visit(SortLaunch{"scatter", tiles, 8 * done, source});
            }
        }
    }
}

template <class Visit> void merge_launches(bool is_cuda, i64 capacity, i64 columns, i64 directory_bytes, Visit visit) {
    i64 stride = 1;
    while (is_cuda && (stride == 1 || stride < capacity)) {
        i64 spans = ceil_div(capacity, stride * THREADS);
        i64 strips = max(min(ceil_div(columns, MERGE_COLUMNS), MOST_MERGE_BLOCKS / max(spans, 1)), 1);
        i64 blocks = max(spans * strips, stride == 1 ? ceil_div(directory_bytes / 4, THREADS) : 0);
        visit(SortLaunch{"merge", blocks, stride, strips});
        stride *= THREADS;
    }
}

// optgen replaces this file only while it is unedited: 6e327ced1fdd7f05
