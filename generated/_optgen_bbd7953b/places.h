// ---- Where things are

// A layout is a count of axes, then each one's length and stride in elements, from the fastest axis to the slowest.
INLINE bool is_strided(const i64* layout) { return HAS_LAYOUTS && layout; }

struct Run {
    i64 offset, length;  // `length` counts the elements that are left along the fastest axis
};

OUTLINE Run run_at(const i64* layout, i64 index) {
    Run run = {0, layout[1] - index % layout[1]};
    for (int axis = 0; axis < layout[0]; ++axis) {
        run.offset += index % layout[1 + 2 * axis] * layout[2 + 2 * axis];
        index /= layout[1 + 2 * axis];
    }
    return run;
}

// Consecutive elements that a CPU takes at once: a piece of a long row, several short rows, or several small matrices.
struct Patch {
    int matrices, rows, columns;

    INLINE int size() const { return matrices * rows * columns; }
};

// Some elements of one row, or of a patch.
struct Place {
    i64 index;  // of the first, in the param and the state
    int count, step = 1;  // they lie `step` apart
    i64 matrix, row, column;  // indices of the values at those levels
    u32 occurrence;  // how often the row has been updated in this step already
#if !OPTGEN_CUDA
    Patch patch;         // their shape, in a dense pass with rows or columns
    bool continues_row;  // so that the lanes still hold the row's values
#endif
#if OPTGEN_SPARSE
    i64 slot;              // of the row's first id
    const void* gradient;  // of the first element; null for zeros
    bool is_sum;           // whether it is a sum of repeats, and so of the working dtype
#endif
};

#if OPTGEN_CUDA
template <int WIDTH, class Visit> INLINE void for_offsets(const i64* layout, i64 index, const Place& at, Visit visit) {
    const i64 stride = layout[2] * at.step;
    Run run = {0, 0};
    FOR_SOME(lane, WIDTH, at.count) {
        if (run.length <= 0) run = run_at(layout, index + lane * at.step);
        visit(lane, run.offset);
        run = {run.offset + stride, run.length - at.step};
    }
}
#else
// A CPU has many lanes, so it also steps along the second axis, and divides only where that one ends.
template <int, class Visit> INLINE void for_offsets(const i64* layout, i64 index, const Place& at, Visit visit) {
    const i64 length = layout[1], stride = layout[2], runs = layout[0] > 1 ? layout[3] : 1, run_stride = layout[0] > 1 ? layout[4] : 0;
    for (int lane = 0, count = at.count; lane < count;) {
        Run run = run_at(layout, index + lane);
        for (i64 left = runs - (index + lane) / length % runs; left && lane < count; --left) {
            for (const int end = lane + int(minimum<i64>(run.length, count - lane)); lane < end; ++lane, run.offset += stride) visit(lane, run.offset);
            run = {run.offset - length * stride + run_stride, length};
        }
    }
}
#endif

template <class T> struct Array {
    T* data;
    const i64* layout;

    INLINE T at(i64 index) const { return data[is_strided(layout) ? run_at(layout, index).offset : index]; }
    template <int WIDTH> INLINE bool is_fast() const {
        return !is_strided(layout) && u64(data) % (WIDTH * sizeof(T) < 16 ? WIDTH * sizeof(T) : 16) == 0;
    }
};

template <int WIDTH, class... Arrays> INLINE bool are_fast(Arrays... arrays) { return (arrays.template is_fast<WIDTH>() && ...); }
template <class T> INLINE Array<T> array_of(void* data, const i64* layout = nullptr) { return {(T*)data, layout}; }
template <class T> INLINE T* operand(const Tensor& tensor, int index) { return (T*)tensor.operands[index]; }
template <class T> INLINE T* buffer(const Tensor& tensor, int index) { return (T*)tensor.buffers[index]; }

// Each element's row-major index in the whole tensor, in two halves. It keys the noise, so each repeat of an id
// moves it on by 2^48.
struct Positions {
    i64 first;
    const i64* layout;

    template <int WIDTH> INLINE bool is_fast() const { return first % WIDTH == 0; }  // so no lane carries into `high`

    template <bool FAST, int WIDTH> INLINE void fill(u32 (&halves)[2][WIDTH], const Place& at) const {
        const u32 low = u32(first + at.index), repeat = at.occurrence << 16, high = u32((first + at.index) >> 32) + repeat;
        FOR_LANES(lane, WIDTH, at.count) {
            halves[0][lane] = low + lane * at.step;
            halves[1][lane] = high + (!FAST && halves[0][lane] < low);
        }
        if (!is_strided(layout)) return;
        for_offsets<WIDTH>(layout, at.index, at, [&](int lane, i64 offset) {
            halves[0][lane] = u32(first + offset), halves[1][lane] = u32((first + offset) >> 32) + repeat;
        });
    }
};

// One value of a level coarser than the element.
struct Item {
    i64 index, matrix;
    i64 origin, within;  // it comes `within` rows or columns after the start of the matrix `origin`
    i64 stored;          // its index in the state; -1 if a sparse batch has no row for it
};

INLINE i64 items_per_matrix(const Tensor& tensor, Level level) {
    return level == ROW ? tensor.rows : level == COLUMN ? tensor.columns : 1;
}
INLINE i64 item_count(const Tensor& tensor, Level level) {
    return level == TENSOR ? 1 : tensor.batch * items_per_matrix(tensor, level);
}

template <class Pass> INLINE i64 columns_of(const Tensor& tensor) { return Pass::COLUMNS ? Pass::COLUMNS : tensor.columns; }

// The length of an array with an entry for each of a pass's reductions. C++ has no empty arrays.
template <class Pass> constexpr int SLOTS = Pass::REDUCTIONS ? Pass::REDUCTIONS : 1;

// The partial results of one value.
struct Parts {
    double* first;
    i64 stride;

    INLINE double& operator[](i64 part) const { return first[part * stride]; }
};

// Finds a value's partial results. Those of rows and columns lie as [part][value], so that neighbouring threads touch
// neighbouring ones, and others as [value][part]. It is static, or GCC would give all modules one `local`.
static INLINE Parts parts_of(const Tensor& tensor, Reduction reduction, i64 matrix, i64 within) {
    const bool is_line = reduction.level == ROW || reduction.level == COLUMN;
    const i64 per_matrix = is_line ? items_per_matrix(tensor, reduction.level) : tensor.parts[reduction.buffer];
#if OPTGEN_LOCAL_BUFFERS
    if (reduction.local >= 0) {
        CHUNK_LOCAL double local[OPTGEN_LOCAL_BUFFERS][LOCAL_VALUES];
        return {local[reduction.local] + (matrix & (tensor.tiles_per_chunk - 1)) * per_matrix + within, 1};
    }
#endif
    return {buffer<double>(tensor, reduction.buffer) + matrix * per_matrix + within, is_line ? tensor.batch * per_matrix : 1};
}

INLINE i64 owner_of(const Step& step, Level level, i64 chunk) {
    i64 low = 0, high = step.tensor_count;
    while (high - low > 1) {
        const i64 middle = (low + high) / 2;
        if (step.tensors[middle].first_chunk[level] <= chunk) low = middle; else high = middle;
    }
    return low;
}

// optgen replaces this file only while it is unedited: 634b54a3bcecd9bd
