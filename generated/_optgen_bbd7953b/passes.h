// ---- Passes
//
// A rule has a struct for each variant's work in each pass. It derives from one of these, and states what differs.

struct Work {
    static constexpr int VARIANT = -1;      // of the tensors that it is for; -1 for all
    static constexpr bool FOLLOWS = false;  // whether it reads what the work before it has left for the same chunk
    static constexpr bool IS_STREAM = false;
    static constexpr int REDUCTIONS = 0;
    static INLINE Reduction reduction(int) { return {}; }
};

// Work on the elements. One is made for each chunk, so that its members are read once.
struct Sweep : Work {
    static constexpr Level LEVEL = ELEMENT;
    static constexpr Access ACCESS = DENSE;
    static constexpr bool IS_TILED = false, GUESSES = false, HAS_QUIET_FORM = false;
    static constexpr int COLUMNS = 0;       // of every tensor that it is for, if the compiler is told
    static constexpr bool MERGES = false;   // CPU: whether it sums the gradients of repeated ids
    static constexpr Level SUMS = ELEMENT;  // CPU: how long those sums are kept: for some lanes, a chunk (ROW) or the step (TENSOR)
    static constexpr bool LOADS_NEW_ARRAYS = true;  // CPU: whether it loads any that earlier links of a stream do not
    static INLINE bool is_skipped(const Step&) { return false; }

    const Step& tables;
    const Tensor& tensor;
    void* const* arrays;
};

// Work on the values of a coarser level, in float64.
struct Fold : Work {
    using real = double;
    static constexpr bool IS_LAZY = false;
    static constexpr bool IS_VECTORISED = false;  // CPU: whether it takes many values at once
};

// Runs one variant's work if the tensor is of that variant. Returns whether the pass goes on to its next work.
template <Level LEVEL, class Pass> INLINE bool run_work(const Step& step, Tensor& tensor, void* const* arrays, i64 chunk) {
    if (Pass::VARIANT >= 0 && tensor.variant != Pass::VARIANT) return true;
    if constexpr (Pass::FOLLOWS) end_link();
    if constexpr (Pass::IS_STREAM) {
        Pass::run(step, tensor, arrays, chunk);
    } else if constexpr (Pass::LEVEL == ELEMENT) {
        if (Pass::is_skipped(step)) return false;
        if constexpr (Pass::HAS_QUIET_FORM) {
            if (Pass::is_quiet(step, tensor)) return sweep<typename Pass::Quiet>(step, tensor, arrays, chunk), true;
        }
        sweep<Pass>(step, tensor, arrays, chunk);
    } else if constexpr (LEVEL == ELEMENT) {
        fold_chunk<Pass>(step, tensor, arrays, chunk);
    } else {
        fold<Pass>(step, tensor, arrays, chunk);
    }
    return true;
}

// Runs one CUDA block's or CPU task's part of a pass: a chunk, a tensor or the model, by its number.
template <Level LEVEL, class... Works> INLINE void run_pass(const Step& step, i64 number) {
    if constexpr (LEVEL == MODEL) {
        fold_model<Works...>(step);
    } else {
        i64 index = number, chunk = 0;
        if constexpr (LEVEL != TENSOR) index = find_owner<LEVEL>(step, number), chunk = number - step.tensors[index].first_chunk[LEVEL];
        void* const* arrays = step.arrays + index * ARRAYS;
        if (arrays[0]) (void)(run_work<LEVEL, Works>(step, step.tensors[index], arrays, chunk) && ...);
    }
}

// A pass that is seldom due has only BLOCKS for each tensor, so that it costs little when it is not. Its condition
// is the tensor's first value, and the table has another row after the tensor's.
template <int BLOCKS, Level LEVEL, class... Works> INLINE void run_pass_if_due(const Step& step, i64 number) {
    const Tensor* tensor = step.tensors + number / BLOCKS;
    if (tensor->values[0] == 0) return;
    for (i64 chunk = tensor->first_chunk[LEVEL] + number % BLOCKS; chunk < tensor[1].first_chunk[LEVEL]; chunk += BLOCKS) {
        run_pass<LEVEL, Works...>(step, chunk);
        end_link();
    }
}

// optgen replaces this file only while it is unedited: 8146cafc55215e9a
