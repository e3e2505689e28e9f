// ---- Sparse gradients
//
// The ids are sorted, which keeps repeats in their order. A slot is a place in that order, and the first slot of a run
// of equal ids stands for the row. A run is summed as a tree: each round merges up to FAN partial sums, each of which
// starts at the run's head or at a multiple of the round's stride. So on a GPU no id makes a long serial loop.
// Padding has the key `table_rows`, so it sorts last, and belongs to no run.

// A table's last entries in Step::arrays, counted from the end. Rows have only the first two.
enum { ID_COUNT = ARRAYS - 1, IDS = ARRAYS - 2, WEIGHTS = ARRAYS - 3, BAG_COUNT = ARRAYS - 4 };
enum { OFFSETS = ARRAYS - 5, OFFSET_COUNT = ARRAYS - 6, OFFSET_BYTES = ARRAYS - 7 };

INLINE i64 integer_at(const void* array, i64 bytes, i64 index) { return bytes == 8 ? ((const i64*)array)[index] : ((const int*)array)[index]; }

// An id's gradient is a row of the values, its source, times its weight if there are weights. The source is the id's
// bag, or without bags its own index.
struct Batch {
    const Tensor& tensor;
    void* const* arrays;
    const void *values, *weights;
    i64 count;

    // CUDA's fast path has no registers to spare for weights, so ids that have them take the general one.
    INLINE Batch(const Tensor& tensor, void* const* arrays, bool is_fast = false)
        : tensor(tensor), arrays(arrays), values(arrays[0]), weights(OPTGEN_CUDA && is_fast ? nullptr : arrays[WEIGHTS]),
          count(values && tensor.id_bytes ? i64(arrays[ID_COUNT]) : 0) {}

    INLINE u32 key(i64 slot) const { return tensor.keys[0][slot]; }
    INLINE bool has_row(i64 slot) const { return slot < count && key(slot) != tensor.table_rows; }
    INLINE bool continues(i64 slot) const { return slot > 0 && has_row(slot) && key(slot) == key(slot - 1); }

    // A lazy pass has a row for each slot on CUDA, and on the CPU one for each run. `head` is the slot that it stands for.
#if OPTGEN_CUDA
    INLINE bool is_run(i64 row) const { return has_row(row) && !continues(row); }
    INLINE i64 head(i64 row) const { return row; }
    INLINE bool has_repeats(i64 row) const { return continues(row + 1); }
#else
    INLINE u32& runs() const { return tensor.counts[0]; }
    INLINE u32* heads() const { return tensor.counts + 1; }  // and after them the end of the last run
    INLINE bool is_run(i64 row) const { return row < runs(); }
    INLINE i64 head(i64 row) const { return heads()[row]; }
    INLINE bool has_repeats(i64 row) const { return head(row + 1) > head(row) + 1; }
    // These are the key and the source at a run's head. They lie in the arrays that the sort no longer needs.
    INLINE u32& run_key(i64 row) const { return tensor.keys[1][row]; }
    INLINE u32& run_source(i64 row) const { return tensor.order[1][row]; }
#endif
    INLINE i64 row_of(i64 row) const { return is_run(row) ? i64(key(head(row))) : -1; }

    INLINE i64 lower_bound(i64 low, i64 high, i64 wanted) const {
        while (low < high) {
            const i64 middle = (low + high) / 2;
            if (key(middle) < wanted) low = middle + 1; else high = middle;
        }
        return low;
    }

    INLINE i64 bag_count() const { return i64(arrays[BAG_COUNT]); }  // without offsets, the bags are of one length
    INLINE i64 offset(i64 bag) const { return integer_at(arrays[OFFSETS], i64(arrays[OFFSET_BYTES]), bag); }

    // Returns what is sorted along with an id: its source, unless its index is needed to find its weight.
    INLINE u32 carried(i64 index, i64 source) const { return weights ? (tensor.sources[index] = u32(source), u32(index)) : u32(source); }
    INLINE u32 source(i64 slot) const { return weights ? tensor.sources[tensor.order[0][slot]] : tensor.order[0][slot]; }
    template <class real, class Gradient> INLINE real weight(i64 slot) const {
        return weights ? decode<real>(((const Gradient*)weights)[tensor.order[0][slot]]) : 1;
    }
    template <class Pass> INLINE const typename Pass::Gradient* given(i64 slot) const {
        return (const typename Pass::Gradient*)values + source(slot) * columns_of<Pass>(tensor);
    }
    template <class real> INLINE real* sum(i64 slot) const { return (real*)tensor.sums + slot * tensor.columns; }
};

// A store that several threads may make at once, where any one's value will do.
#ifndef OPTGEN_EMULATED
template <class T> INLINE void announce(volatile T* address, T value) { *address = value; }
#endif

// Makes the step skip. The status becomes 1 + the tensor's index, negated if its offsets are at fault.
INLINE void refuse(const Step& step, const Batch& batch, int sign) {
    announce(step.hypers + step.group_count * HYPERS + ROWS_VALID, 0.0);
    announce(step.status, sign * i64(1 + (&batch.tensor - step.tensors)));
}

// Reads an id. A bad one counts as padding, so that no pass reads outside the table before the step is abandoned.
INLINE u32 checked_id(const Step& step, const Batch& batch, i64 index) {
    const i64 id = integer_at(batch.arrays[IDS], batch.tensor.id_bytes, index);
    if (id >= 0 && id < batch.tensor.table_rows) return u32(id);
    if (id != PADDING_ID) refuse(step, batch, 1);
    return u32(batch.tensor.table_rows);
}

// Checks every `team`th offset. They rise from 0, and one that follows the last bag's is the number of ids.
INLINE void check_offsets(const Step& step, const Batch& batch, i64 first, i64 team) {
    for (i64 bag = first; bag < i64(batch.arrays[OFFSET_COUNT]); bag += team) {
        const i64 least = bag == batch.bag_count() ? batch.count : bag ? batch.offset(bag - 1) : 0;
        if (batch.offset(bag) < least || batch.offset(bag) > (bag ? batch.count : 0)) refuse(step, batch, -1);
    }
}

INLINE bool has_entry(const Tensor& tensor, i64 entry) { return tensor.directory && (entry - 1) * DIRECTORY_ROWS < tensor.table_rows; }

template <class Pass> INLINE void find_gradient(const Batch& batch, Place& at) {
    if (Pass::ACCESS == SCATTERED) {
        const u32* entry = batch.tensor.directory + at.row / DIRECTORY_ROWS;
        at.slot = batch.lower_bound(entry[0], entry[1], at.row);
        if (at.slot == entry[1] || batch.key(at.slot) != at.row) return;
    } else {
        if (OPTGEN_CUDA && !batch.is_run(at.row)) return void(at.count = 0);  // The CPU's loops stop at the last.
        at.slot = batch.head(at.row);
        at.index = batch.key(at.slot) * columns_of<Pass>(batch.tensor) + at.column;
    }
    at.is_sum = Pass::ACCESS == LAZY ? batch.has_repeats(at.row) : Pass::ACCESS == SCATTERED && batch.continues(at.slot + 1);
    if (at.is_sum) at.gradient = batch.sum<typename Pass::real>(at.slot) + at.column;
    else at.gradient = batch.given<Pass>(at.slot) + at.column;
}

template <bool FAST, class Gradient, class real, int WIDTH>
INLINE void read_row(Loaded<real, WIDTH>& loaded, const Batch& batch, const Place& at) {
    if (!at.gradient) {
        fill(loaded, at.count, [](int) { return real(0); });
    } else if ((sizeof(Gradient) == sizeof(real) && !batch.weights) || at.is_sum) {
        read<FAST>(loaded, array_of<real>((void*)at.gradient, nullptr), 0, at);
    } else {
        Loaded<Gradient, WIDTH> given;
        read<FAST>(given, array_of<Gradient>((void*)at.gradient, nullptr), 0, at);
        if (FAST && !OPTGEN_CUDA) return;  // On the CPU that read was only a prefetch.
        const auto stored = given.data();
        const real weight = batch.weight<real, Gradient>(at.slot + at.occurrence);
        fill(loaded, at.count, [&](int lane) { return weight * decode<real>(stored[lane]); });
    }
}

// optgen replaces this file only while it is unedited: 25b08ecb32a721e5
