// ---- The values of a coarser level

// Combines each value's partial results in order. It needs the `room` only if a value has several.
template <class Pass> INLINE const double* fold_lanes(double* room, const Tensor& tensor, Reduction reduction, const Item& first, int count) {
    const Parts parts = parts_of(tensor, reduction, first.matrix, first.within);
    const i64 part_count = tensor.parts[reduction.buffer];
    if (part_count == 1) return parts.first;
    if (Pass::LEVEL == MATRIX && part_count) return total_rows(reduction.combine, room, parts.first, count, part_count), room;
    FOR_LANES(lane, 0, count) room[lane] = identity(reduction.combine);
    for (i64 part = 0; part < part_count; ++part)
        FOR_LANES(lane, 0, count) room[lane] = combine(reduction.combine, room[lane], parts.first[part * parts.stride + lane]);
    return room;
}

// One value's reductions.
struct Folded {
    const double* const* lanes;
    int lane;

    INLINE double operator[](int k) const { return lanes[k][lane]; }
};

// Computes these values side by side, unless they call the C library, whose vector functions round differently.
template <class Pass> INLINE void fold_range(const Step& step, Tensor& tensor, void* const* arrays, i64 first, i64 end) {
    if constexpr (!Pass::IS_VECTORISED) {
        fold_items<Pass>(step, tensor, arrays, first, end, 1);
    } else {
        constexpr int WIDTH = 256;
        const double share = 1.0 / items_per_matrix(tensor, Pass::LEVEL);
        for (; first < end; first += WIDTH) {
            const int count = int(minimum<i64>(end - first, WIDTH));
            const Item item = item_at<Pass>(tensor, arrays, first);
            alignas(64) double room[SLOTS<Pass>][WIDTH];
            const double* folded[SLOTS<Pass>];
            Pass::fetch(tensor, first + 3 * WIDTH, count);
            FOR_REDUCTIONS(k, Pass::LEVEL) folded[k] = fold_lanes<Pass>(room[k], tensor, Pass::reduction(k), item, count);
            const double middle = item.within + 0.5;
            const auto compute = [&](int lane) {
                const i64 matrix = item.matrix + (Pass::LEVEL == MATRIX ? lane : int((middle + lane) * share));  // Integers have no vector division.
                Pass::compute(step, tensor, arrays, {first + lane, matrix, item.matrix, item.within + lane, first + lane}, Folded{folded, lane});
            };
            FOR_LANES(lane, WIDTH, count) compute(lane);
        }
    }
}

template <class Pass> FLATTENED void fold(const Step& step, Tensor& tensor, void* const* arrays, i64 chunk) {
    const i64 items = item_count(tensor, Pass::LEVEL), end = minimum((chunk + 1) * CPU_FOLD_ITEMS, items);
    fold_range<Pass>(step, tensor, arrays, chunk * CPU_FOLD_ITEMS, end);
}

template <class Pass> FLATTENED void fold_chunk(const Step& step, Tensor& tensor, void* const* arrays, i64 chunk) {
    fold_range<Pass>(step, tensor, arrays, first_item(tensor, Pass::LEVEL, chunk), first_item(tensor, Pass::LEVEL, chunk + 1));
}

template <class Pass> void fold_model(const Step& step) {
    double folded[SLOTS<Pass>];
    FOR_REDUCTIONS(k, MODEL) {
        folded[k] = identity(Pass::reduction(k).combine);
        for (i64 index = 0; index < step.tensor_count; ++index)
            if (step.arrays[index * ARRAYS])
                folded[k] = combine(Pass::reduction(k).combine, folded[k], Pass::share(step, step.tensors[index], k));
    }
    Pass::compute(step, folded);
}

// optgen replaces this file only while it is unedited: 4f2967dd67361bad
