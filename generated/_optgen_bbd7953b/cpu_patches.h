// ---- Patches: how a dense pass with rows or columns fills its lanes, however short the rows are
//
// The rule runs on a patch as on one flat row. So the value of a row, a column or a matrix is first repeated for each
// of its elements, and the lanes' totals are combined afterwards.

// Marks a loop of a few rounds, which the compiler would slow by unrolling it or by calling memcpy.
#define AS_WRITTEN asm volatile("")

constexpr int PIECE = 64;  // bytes that are copied at once. The last piece of a run goes past its end.
template <class T> constexpr int HALF_PIECE = PIECE / 2 / sizeof(T);  // in lanes
constexpr int COLUMNS_AT_ONCE = 4;

// How many runs of this size to take at once. A power of two leaves the fewest lanes over after the last whole vector.
INLINE int runs_within(int lanes, i64 size) {
    int count = 1;
    while (2 * count * size <= lanes) count *= 2;
    return count;
}

// The largest of a tensor's patches.
INLINE Patch patch_of(const Tensor& tensor, int width) {
    const int lanes = width - PIECE / sizeof(float), columns = int(tensor.columns);
    if (2 * tensor.columns > lanes) return {1, 1, width / 2};
    if (tensor.tile_rows * columns > lanes) return {1, runs_within(lanes, columns), columns};
    return {tensor.row_tiles > 1 ? 1 : runs_within(lanes, tensor.rows * columns), int(tensor.tile_rows), columns};
}

// Fills the lanes with each of the values, `times` over.
template <class T> OUTLINE void repeat_values(T* __restrict lanes, const T* __restrict values, int count, int times) {
    const auto repeat = [&](int length, int piece) __attribute__((always_inline)) {
        for (const T* value = values; value < values + count; ++value, lanes += times)
            for (int done = 0; done < length; done += piece) {
                AS_WRITTEN;
                FOR_LANES(lane, 0, piece) lanes[done + lane] = *value;
            }
    };
    if (times == 3) {
        FOR_LANES(row, 0, count) lanes[3 * row] = lanes[3 * row + 1] = lanes[3 * row + 2] = values[row];
    } else {
        times <= HALF_PIECE<T> ? repeat(1, HALF_PIECE<T>) : repeat(times, 2 * HALF_PIECE<T>);
    }
}

// Fills the lanes with each matrix's values for its columns, once for each of its rows.
template <int WIDTH, class T> OUTLINE void repeat_rows(T* __restrict lanes, const T* __restrict values, Patch patch) {
    T padded[WIDTH];
    __builtin_memcpy(padded, values, patch.matrices * patch.columns * sizeof(T));
    const auto repeat = [&](int rows, int length, int piece) __attribute__((always_inline)) {
        for (const T* matrix = padded; matrix < padded + patch.matrices * patch.columns; matrix += patch.columns)
            for (int row = 0; row < rows; ++row, lanes += patch.columns)
                for (int done = 0; done < length; done += piece) {
                    AS_WRITTEN;
                    __builtin_memcpy(lanes + done, matrix + done, piece * sizeof(T));
                }
    };
    if (patch.rows == 3 && patch.columns == 3) repeat(3, 1, 4);
    else if (patch.columns <= HALF_PIECE<T>) repeat(patch.rows, 1, HALF_PIECE<T>);
    else repeat(patch.rows, patch.columns, 2 * HALF_PIECE<T>);
}

// Reads the values of the rows, the columns or the matrices, one for each lane.
template <bool LATER, Level LEVEL, class T, int WIDTH> INLINE void spread(Lanes<T, WIDTH>& lanes, Array<T> array, const Place& at) {
    T* const values = array.data + (LEVEL == COLUMN ? at.column : LEVEL == ROW ? at.row : at.matrix);
    const Patch patch = at.patch;
    const int count = patch.matrices * (LEVEL == COLUMN ? patch.columns : LEVEL == ROW ? patch.rows : 1);
    if (LATER) return prefetch(values + 4 * count, patch.matrices > 1 ? count : 0);
    if (LEVEL == COLUMN && patch.rows == 1) lanes.elements = values;
    else if (LEVEL == COLUMN) repeat_rows<WIDTH>(lanes.own(), values, patch);
    else if (at.continues_row) lanes.own();
    else if (at.count == patch.columns) fill(lanes, at.count, [value = *values](int) { return value; });
    else repeat_values(lanes.own(), values, count, LEVEL == ROW ? patch.columns : patch.rows * patch.columns);
}

// Totals each of `rows` runs of terms. This and the next are static so that the compiler can build them for one `how`.
static OUTLINE void total_rows(Combine how, double* __restrict totals, const double* __restrict terms, int rows, i64 length) {
    // So short a loop becomes vectors only if its length is known, and most small matrices are 3 x 3 kernels.
    if (length == 3) {
        FOR_LANES(row, 0, rows) totals[row] = combine(how, combine(how, terms[3 * row], terms[3 * row + 1]), terms[3 * row + 2]);
        return;
    }
    const i64 whole = length & -8;
    for (int row = 0; whole && row < rows; ++row) {
        const double* const first = terms + row * length;
        double running[8];
        FOR_LANES(lane, 0, 8) running[lane] = first[lane];
        for (i64 done = 8; done < whole; done += 8) {
            AS_WRITTEN;
            FOR_LANES(lane, 0, 8) running[lane] = combine(how, running[lane], first[done + lane]);
        }
        FOR_LANES(lane, 0, 4) running[lane] = combine(how, running[lane], running[4 + lane]);
        totals[row] = combine(how, combine(how, running[0], running[2]), combine(how, running[1], running[3]));
    }
    if (!whole) {
        FOR_LANES(row, 0, rows) totals[row] = terms[row * length];
    }
    for (i64 column = whole ? whole : 1; column < length; ++column)
        FOR_LANES(row, 0, rows) totals[row] = combine(how, totals[row], terms[row * length + column]);
}

// Totals each column of each matrix. It reads fewer than COLUMNS_AT_ONCE terms past the patch.
template <int WIDTH> static OUTLINE void total_columns(Combine how, double* __restrict totals, const double* __restrict terms, Patch patch) {
    double padded[WIDTH];
    const auto add = [&](int rows, int columns) __attribute__((always_inline)) {
        for (int matrix = 0; matrix < patch.matrices; ++matrix)
            for (int column = 0; column < columns; column += COLUMNS_AT_ONCE) {
                const double* const top = terms + matrix * rows * columns + column;
                double running[COLUMNS_AT_ONCE];
                FOR_LANES(lane, 0, COLUMNS_AT_ONCE) running[lane] = top[lane];
                for (int row = 1; row < rows; ++row) {
                    AS_WRITTEN;
                    FOR_LANES(lane, 0, COLUMNS_AT_ONCE) running[lane] = combine(how, running[lane], top[row * columns + lane]);
                }
                FOR_LANES(lane, 0, COLUMNS_AT_ONCE) padded[matrix * columns + column + lane] = running[lane];
            }
    };
    patch.rows == 3 && patch.columns == 3 ? add(3, 3) : add(patch.rows, patch.columns);
    __builtin_memcpy(totals, padded, patch.matrices * patch.columns * sizeof(double));
}

// optgen replaces this file only while it is unedited: 90af9102313c1753
