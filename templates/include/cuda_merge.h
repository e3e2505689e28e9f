// ---- Summing the gradients of repeated ids

[[maybe_unused]] constexpr int MERGE_WIDTH = MERGE_COLUMNS / WARP;

// Calls the function with a null pointer to the type of the tensor's gradient, and one to that of its sums. The rule's
// file defines it.
template <class Function> INLINE void with_types(const Tensor& tensor, Function function);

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

// A warp adds up its lanes' terms in their order, for one strip of columns. A term is `weight` times a row of `rows`.
template <class real, class Source>
INLINE void merge_terms(const Batch& batch, bool is_first_round, Term term, const Source* rows, u32 row, real weight, i64 first_column) {
    constexpr int IN_FLIGHT = sizeof(real) > 4 ? 2 : 8;  // More would spill.
    const i64 columns = batch.tensor.columns, column = first_column + threadIdx.x % WARP;
    const int count = int(minimum<i64>((columns - column + WARP - 1) / WARP, MERGE_WIDTH));
    real total[MERGE_WIDTH] = {};
    int target = -1;
    const auto store = [&] {
        if (target >= 0) FOR_SOME(k, MERGE_WIDTH, count) batch.sum<real>(target)[column + k * WARP] = total[k];
    };
    for (u32 left = __ballot_sync(0xFFFFFFFFu, term.exists); left;) {
        const int taken = __popc(left);
        Source terms[IN_FLIGHT][MERGE_WIDTH] = {};
        int lanes[IN_FLIGHT];
        FOR_SOME(j, IN_FLIGHT, taken) {
            const int lane = lanes[j] = __ffs(left) - 1;
            const Source* const source = rows + __shfl_sync(0xFFFFFFFFu, row, lane) * columns + column;
            FOR_SOME(k, MERGE_WIDTH, count) terms[j][k] = source[k * WARP];
            left &= left - 1;
        }
        FOR_SOME(j, IN_FLIGHT, taken) {
            if (const int next = __shfl_sync(0xFFFFFFFFu, term.target, lanes[j]); next >= 0) {
                store(), target = next;
                FOR_SOME(k, MERGE_WIDTH, count) total[k] = is_first_round ? 0 : batch.sum<real>(target)[column + k * WARP];
            }
            const real factor = batch.weights ? __shfl_sync(0xFFFFFFFFu, weight, lanes[j]) : 1;
            FOR_LANES(k, MERGE_WIDTH, 0) total[k] += factor * decode<real>(terms[j][k]);
        }
    }
    store();
}

// A block makes two rounds, the first with a thread for each multiple of the stride.
template <class Gradient, class real>
INLINE void merge(const Batch& batch, i64 span, i64 stride, i64 first_strip, i64 strips, Gradient*, real*) {
    for (i64 column = first_strip * MERGE_WIDTH * WARP; column < batch.tensor.columns; column += strips * MERGE_WIDTH * WARP) {
#pragma unroll 1
        for (int threads = THREADS; threads > 1; threads /= FAN) {
            const i64 multiple = span * threads + threadIdx.x, round_stride = stride * (THREADS / threads);
            const Term term = threadIdx.x < threads ? term_at(batch, multiple, round_stride) : Term{false, -1};
            const bool is_first = round_stride == 1;
            const u32 row = is_first && term.exists ? batch.source(multiple) : u32(multiple * round_stride);
            const real weight = is_first && term.exists ? batch.weight<real, Gradient>(multiple) : 1;
            if (is_first && sizeof(Gradient) != sizeof(real)) merge_terms<real>(batch, true, term, (const Gradient*)batch.values, row, weight, column);
            else merge_terms<real>(batch, is_first, term, (const real*)(is_first ? batch.values : batch.tensor.sums), row, weight, column);
            __syncthreads();
        }
    }
}

// Each tensor has arguments[0] blocks. arguments[1] is the stride, and arguments[2] blocks share the columns.
KERNEL(4) optgen_merge(const Step step, const Launch launch) {
    static_assert(FAN * FAN == THREADS, "a block makes two whole rounds");
    const i64 index = launch.first + blockIdx.x / launch.arguments[0], block = blockIdx.x % launch.arguments[0];
    const i64 stride = launch.arguments[1], strips = launch.arguments[2];
    const Batch batch(step.tensors[index], step.arrays + index * ARRAYS);
    const i64 entry = block * THREADS + threadIdx.x;
    if (stride == 1 && has_entry(batch.tensor, entry)) batch.tensor.directory[entry] = u32(batch.lower_bound(0, batch.count, entry * DIRECTORY_ROWS));
    if (block / strips * THREADS * stride >= batch.count) return;
    with_types(batch.tensor, [&](auto... types) { merge(batch, block / strips, stride, block % strips, strips, types...); });
}
