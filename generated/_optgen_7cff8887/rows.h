// ---- Sparse gradients
//
// The ids are sorted, which keeps repeats in their order. A slot is a place in that order, and the first slot of a run
// of equal ids stands for the row. A run is summed as a tree: each round merges up to FAN partial sums, each of which
// starts at the run's head or at a multiple of the round's stride. So no id, however common, makes a long serial loop.
// Padding has the key `table_rows`, so it sorts last, and belongs to no run.

struct Batch {
    const Tensor& tensor;
    const void *values, *ids;
    i64 count;

    INLINE Batch(const Tensor& tensor, void* const* arrays)
        : tensor(tensor), values(arrays[0]), ids(arrays[ARRAYS - 2]), count(values && tensor.id_bytes ? i64(arrays[ARRAYS - 1]) : 0) {}

    INLINE u32 key(i64 slot) const { return tensor.keys[0][slot]; }
    INLINE bool has_row(i64 slot) const { return slot < count && key(slot) != tensor.table_rows; }
    INLINE bool continues(i64 slot) const { return slot > 0 && has_row(slot) && key(slot) == key(slot - 1); }
    INLINE i64 row_of(i64 slot) const { return has_row(slot) && !continues(slot) ? i64(key(slot)) : -1; }

    INLINE i64 lower_bound(i64 low, i64 high, i64 wanted) const {
        while (low < high) {
            const i64 middle = (low + high) / 2;
            if (key(middle) < wanted) low = middle + 1; else high = middle;
        }
        return low;
    }

    template <class Gradient> INLINE const Gradient* given(i64 slot) const {
        return (const Gradient*)values + tensor.order[0][slot] * tensor.columns;
    }
    template <class real> INLINE real* sum(i64 slot) const { return (real*)tensor.sums + slot * tensor.columns; }
};

// Calls the function with a null pointer to the type of the tensor's gradient, and one to that of its sums. The rule's
// file defines it.
template <class Function> INLINE void with_types(const Tensor& tensor, Function function);

// A store that several threads may make at once, where any one's value will do.
#ifndef OPTGEN_EMULATED
template <class T> INLINE void announce(volatile T* address, T value) { *address = value; }
#endif

// A bad id counts as padding, so that no pass reads outside the table before the step is abandoned.
INLINE u32 checked_id(const Step& step, const Batch& batch, i64 index) {
    const i64 id = batch.tensor.id_bytes == 8 ? ((const i64*)batch.ids)[index] : ((const int*)batch.ids)[index];
    if (id >= 0 && id < batch.tensor.table_rows) return u32(id);
    if (id != PADDING_ID) {
        announce(step.hypers + step.group_count * HYPERS + ROWS_VALID, 0.0);
        announce(step.status, i64(1 + (&batch.tensor - step.tensors)));
    }
    return u32(batch.tensor.table_rows);
}

INLINE void fill_directory(const Batch& batch, i64 entry) {
    if (batch.tensor.directory && (entry - 1) * DIRECTORY_ROWS < batch.tensor.table_rows)
        batch.tensor.directory[entry] = u32(batch.lower_bound(0, batch.count, entry * DIRECTORY_ROWS));
}

// What a round adds at one multiple of its stride: a given gradient in the first round, and a partial sum in the rest.
struct Term {
    bool exists;
    int target;  // the slot whose sum it starts to add to; -1 if it goes where the term before it did
};

INLINE Term term_at(const Batch& batch, i64 multiple, i64 stride) {
    const i64 slot = multiple * stride;
    const bool is_first = multiple % FAN == 0, continues = batch.continues(slot);
    if (stride == 1) return {continues || batch.continues(slot + 1), is_first || !continues ? int(slot) : -1};
    if (is_first || !continues) return {false, -1};
    const bool starts = multiple % FAN == 1 || batch.key(slot - stride - 1) != batch.key(slot);
    return {true, starts ? int(batch.lower_bound(slot - stride, slot, batch.key(slot))) : -1};
}

// A lazy pass has a row for each slot, and the others one for each row of the table.
template <class Pass> INLINE void find_gradient(const Batch& batch, Place& at) {
    i64 slot = at.row;
    if (Pass::ACCESS == SCATTERED) {
        const u32* entry = batch.tensor.directory + at.row / DIRECTORY_ROWS;
        slot = batch.lower_bound(entry[0], entry[1], at.row);
        if (slot == entry[1] || batch.key(slot) != at.row) return;
    } else {
        const i64 row = batch.row_of(slot);
        at.index = row * batch.tensor.columns + at.column;
        if (row < 0) return void(at.count = 0);
    }
    at.is_sum = Pass::ACCESS != REPEATED && batch.continues(slot + 1);
    if (at.is_sum) at.gradient = batch.sum<typename Pass::real>(slot) + at.column;
    else at.gradient = batch.given<typename Pass::Gradient>(slot) + at.column;
}

template <bool FAST, class Gradient, class real, int WIDTH> INLINE void read_row(Loaded<real, WIDTH>& loaded, const Place& at) {
    if (!at.gradient) {
        fill(loaded, at.count, [](int) { return real(0); });
    } else if (at.is_sum || sizeof(Gradient) == sizeof(real)) {
        read<FAST>(loaded, array_of<real>((void*)at.gradient, nullptr), 0, at);
    } else {
        Loaded<Gradient, WIDTH> given;
        read<FAST>(given, array_of<Gradient>((void*)at.gradient, nullptr), 0, at);
        const auto stored = given.data();
        fill(loaded, at.count, [&](int lane) { return decode<real>(stored[lane]); });
    }
}

// optgen replaces this file only while it is unedited: 3491fb574e59c358
