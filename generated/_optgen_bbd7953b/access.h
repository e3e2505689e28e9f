// Raises lanes to a power. An exponent that is a setting is mostly a half, and a root costs far less than pow.
template <class real, int WIDTH> INLINE void raise_lanes(real (&lanes)[WIDTH], real exponent, int count) {
    const auto root = [](real x) { return sqrt(choose(x == -infinity<real>(), -x, x + real(0))); };
    if (exponent == real(0.5)) {
        FOR_LANES(lane, WIDTH, count) lanes[lane] = root(lanes[lane]);
    } else if (exponent == real(-0.5)) {
        FOR_LANES(lane, WIDTH, count) lanes[lane] = 1 / root(lanes[lane]);
    } else {
        map_lanes(lanes, lanes, count, [=](real x, real) { return pow(x, exponent); });
    }
}

// Moves on to the row's next gradient, where repeated ids are applied one by one.
template <class Pass> INLINE bool next_occurrence(const Tensor& tensor, void* const* arrays, Place& at) {
#if OPTGEN_SPARSE
    if (Pass::ACCESS != REPEATED) return false;
    const Batch batch(tensor, arrays);
    if (!batch.continues(at.slot + ++at.occurrence)) return false;
    at.gradient = batch.given<Pass>(at.slot + at.occurrence) + at.column;
    return true;
#else
    return false;
#endif
}

template <class Pass> INLINE Item item_at(const Tensor& tensor, void* const* arrays, i64 index) {
    const i64 per_matrix = items_per_matrix(tensor, Pass::LEVEL), matrix = Pass::IS_LAZY ? 0 : index / per_matrix;
    Item item = {index, matrix, matrix, index - matrix * per_matrix, index};
#if OPTGEN_SPARSE
    if (Pass::IS_LAZY) item.stored = Batch(tensor, arrays).row_of(index);
#endif
    return item;
}

// Folds every `team`th partial result of one value, starting from the `first`.
INLINE double fold_parts(const Tensor& tensor, Reduction reduction, const Item& item, i64 first, int team) {
    const Parts parts = parts_of(tensor, reduction, item.origin, item.within);
    double total = identity(reduction.combine);
    IN_BATCHES for (i64 part = first; part < tensor.parts[reduction.buffer]; part += team) total = combine(reduction.combine, total, parts[part]);
    return total;
}

// Computes every `team`th of these values of a level.
template <class Pass> INLINE void fold_items(const Step& step, Tensor& tensor, void* const* arrays, i64 first, i64 end, int team) {
    for (i64 index = first; index < end; index += team) {
#if !OPTGEN_CUDA
        asm volatile("");  // Vectorised, this loop would round some values' functions differently from the others'.
#endif
        const Item item = item_at<Pass>(tensor, arrays, index);
        double folded[SLOTS<Pass>];
        FOR_REDUCTIONS(k, Pass::LEVEL) folded[k] = fold_parts(tensor, Pass::reduction(k), item, 0, 1);
        Pass::compute(step, tensor, arrays, item, folded);
    }
}

// optgen replaces this file only while it is unedited: cf2ca474e2309687
