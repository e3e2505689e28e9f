// The functions that a package's header declares, for the device of the file that includes this.

#define TRY(call) do if (const int error = (call)) return error; while (false)
#define PUBLIC extern "C" __attribute__((visibility("default")))
#if OPTGEN_CUDA
#define API(name) OPTGEN_NAME(cuda##name)
#define AND_STREAM , void* stream
#else
#define API(name) OPTGEN_NAME(cpu##name)
#define AND_STREAM
#endif

// The latest error. These symbols are weak, since a program may link both of a package's devices.
extern "C" {
__attribute__((weak, visibility("default"))) __thread int OPTGEN_NAME(error_code);
__attribute__((weak, visibility("default"))) __thread char OPTGEN_NAME(error_text)[512];
}

namespace OPTGEN_NAMESPACE::host {

using Options = OPTGEN_NAME(options);
using Held = OPTGEN_NAME(state);
constexpr int BAD_ARGUMENT = OPTGEN_NAME(bad_argument), BAD_HYPER = OPTGEN_NAME(bad_hyper), BAD_ID = OPTGEN_NAME(bad_id);
constexpr int OUT_OF_MEMORY = OPTGEN_NAME(out_of_memory), MOST_GROUPS = 1 << 16;

__attribute__((format(printf, 2, 3))) inline int fail(int code, const char* format, ...) {
    va_list values;
    va_start(values, format);
    vsnprintf(OPTGEN_NAME(error_text), sizeof OPTGEN_NAME(error_text), format, values);
    va_end(values);
    return OPTGEN_NAME(error_code) = code;
}

#if OPTGEN_CUDA
#include "host_cuda.h"
#else
#include "host_cpu.h"
constexpr void* stream = nullptr;
#endif
#include "host_plan.h"
#include "host_optimizer.h"

inline Optimizer* opened(const API()* handle) { return (Optimizer*)handle; }

inline int check_tensor(const API()* handle, i64 tensor) {
    if (!handle) return fail(BAD_ARGUMENT, "the optimizer is null");
    return tensor >= 0 && tensor < opened(handle)->member_count ? 0 : fail(BAD_ARGUMENT, "there is no tensor %lld", tensor);
}

inline int find_name(List<const char*> names, const char* name) {
    for (const char* const& each : names) if (name && !strcmp(each, name)) return int(&each - names.begin());
    return -1;
}

inline int count_groups(const OPTGEN_NAME(tensor)* tensors, i64 count, i64& groups) {
    if (!tensors || count < 1 || count >> 30) return fail(BAD_ARGUMENT, "there must be at least one tensor, and under 2^30");
    for (i64 index = 0; index < count; ++index) {
        const int group = tensors[index].group;
        if (group < 0 || group >= MOST_GROUPS) return fail(BAD_ARGUMENT, "the group of tensor %lld must be in [0, %d), not %d", index, MOST_GROUPS, group);
        groups = max(groups, group + 1);
    }
    return 0;
}

PUBLIC __attribute__((weak)) Hypers OPTGEN_NAME(defaults)(void) {
    Hypers hypers = {};
    double* value = (double*)&hypers;
    for (const HyperField& field : HYPER_FIELDS) *value++ = field.preset;
    return hypers;
}

PUBLIC __attribute__((weak)) int OPTGEN_NAME(last_error)(void) { return OPTGEN_NAME(error_code); }

PUBLIC __attribute__((weak)) const char* OPTGEN_NAME(error)(int code) {
    static const char* const texts[] = {"no error", "a bad argument", "a bad hyper", "a row id outside its table", "out of memory", "CUDA failed"};
    return code && code == OPTGEN_NAME(error_code) ? OPTGEN_NAME(error_text) : unsigned(code) < 6 ? texts[code] : "an unknown error";
}

PUBLIC void API(_destroy)(API()* handle) {
    if (Optimizer* const self = opened(handle)) {
        self->release(self->block), self->release(self->state_memory), self->device.close();
        OPTGEN_CUDA ? free(self) : self->options.release(self->options.context, self);
    }
}

PUBLIC API()* API(_create_with)(const OPTGEN_NAME(tensor)* tensors, int64_t count, const Options* options) {
    Optimizer sketch = {};
    Options& chosen = sketch.options = options ? *options : Options{};
    if (!chosen.allocate != !chosen.release) return fail(BAD_ARGUMENT, "give both `allocate` and `release`, or neither"), nullptr;
    if (chosen.threads < 0 || chosen.threads > 1024) return fail(BAD_ARGUMENT, "`threads` must be in [0, 1024], not %d", chosen.threads), nullptr;
    if (!chosen.allocate) chosen.allocate = Device::allocate, chosen.release = Device::release;
    if (count_groups(tensors, sketch.member_count = count, sketch.group_count)) return nullptr;
    Cursor needed = {};
    sketch.lay_out(needed);
    Cursor memory = {OPTGEN_CUDA ? malloc(needed.size) : chosen.allocate(chosen.context, needed.size)};
    if (!memory.base) return fail(OUT_OF_MEMORY, "could not allocate %lld bytes for the optimizer", needed.size), nullptr;
    sketch.lay_out(memory);
    memcpy(memset(memory.base, 0, needed.size), &sketch, sizeof sketch);
    API()* const handle = (API()*)memory.base;
    return opened(handle)->start(tensors) ? (API(_destroy)(handle), nullptr) : handle;
}

PUBLIC API()* API(_create)(const OPTGEN_NAME(tensor)* tensors, int64_t count) { return API(_create_with)(tensors, count, nullptr); }

PUBLIC int API(_step)(API()* handle, const Hypers* hypers AND_STREAM) {
    return handle && hypers ? opened(handle)->run(hypers, 0, stream) : fail(BAD_ARGUMENT, "the optimizer or the hypers are null");
}

PUBLIC int API(_step_groups)(API()* handle, const Hypers* hypers, int64_t count AND_STREAM) {
    if (!handle || !hypers) return fail(BAD_ARGUMENT, "the optimizer or the hypers are null");
    const i64 groups = opened(handle)->group_count;
    return count < groups ? fail(BAD_ARGUMENT, "there are %lld groups, but hypers for %lld", groups, i64(count)) : opened(handle)->run(hypers, 1, stream);
}

PUBLIC int API(_set_grad)(API()* handle, int64_t tensor, const void* grad) {
    TRY(check_tensor(handle, tensor));
    return opened(handle)->members[tensor].set_grad(grad, nullptr, 0, 0);
}

#if OPTGEN_SPARSE
PUBLIC int API(_set_rows)(API()* handle, int64_t tensor, const void* values, const void* ids, size_t id_size, int64_t count) {
    TRY(check_tensor(handle, tensor));
    Member& member = opened(handle)->members[tensor];
    if (!member.ndim || member.table_rows() > MAX_TABLE_ROWS) return fail(BAD_ARGUMENT, "a table needs an axis of rows, and at most %lld of them", MAX_TABLE_ROWS);
    if (count < 0 || count > MAX_IDS || count > (1ll << 44) / max(member.slice(), 1)) return fail(BAD_ARGUMENT, "a step cannot take %lld ids", i64(count));
    if ((id_size != 4 && id_size != 8) || u64(ids) % id_size) return fail(BAD_ARGUMENT, "ids must be aligned integers of 4 or 8 bytes");
    if (count && (!ids || (!values && member.slice()))) return fail(BAD_ARGUMENT, "the ids or the values are null");
    // An empty batch still counts as a step, so it needs an address, which nothing reads.
    return member.set_grad(values ? values : opened(handle)->state_memory, ids, i64(id_size), count);
}

PUBLIC int API(_set_bags)(API()* handle, int64_t tensor, const void* values, const void* ids, size_t id_size, int64_t count,
                          const void* offsets, int64_t bags, const void* weights) {
    if (bags < (count > 0) || bags > MAX_IDS) return fail(BAD_ARGUMENT, "%lld ids cannot be in %lld bags", i64(count), i64(bags));
    if (bags && (!offsets || u64(offsets) % max(id_size, 1))) return fail(BAD_ARGUMENT, "the offsets are null or misaligned");
    if (u64(weights) % GRAD_BYTES) return fail(BAD_ARGUMENT, "the weights are misaligned");
    TRY(API(_set_rows)(handle, tensor, values, ids, id_size, count));
    Member& member = opened(handle)->members[tensor];
    return member.offsets = offsets, member.bag_count = bags, member.weights = weights, 0;
}
#endif

PUBLIC int API(_set_input)(API()* handle, int64_t tensor, const char* name, const void* values) {
    TRY(check_tensor(handle, tensor));
    const int input = find_name(INPUT_NAMES, name);
    if (input < 0 || u64(values) % REAL_BYTES) return fail(BAD_ARGUMENT, "the rule's tensors have no such input, or it is misaligned");
    return opened(handle)->members[tensor].inputs[input] = values, 0;
}

PUBLIC const Held* API(_states)(const API()* handle, int64_t* count) {
    if (!handle || !count) return fail(BAD_ARGUMENT, "the optimizer or the count is null"), nullptr;
    return *count = opened(handle)->state_count, opened(handle)->states;
}

PUBLIC const Held* API(_state)(const API()* handle, int64_t tensor, const char* name) {
    if (check_tensor(handle, tensor == -1 ? 0 : tensor)) return nullptr;
    const Optimizer& self = *opened(handle);
    const Held* const found = !name      ? nullptr
                              : tensor < 0 ? find_state(self.states, STATES_OF_MODEL.size(), name)
                                           : find_state(self.members[tensor].states, self.members[tensor].state_count, name);
    return found ? found : (fail(BAD_ARGUMENT, "tensor %lld has no state `%s`", i64(tensor), name ? name : ""), nullptr);
}

PUBLIC int API(_report)(API()* handle, const char* name, double* values, int64_t count AND_STREAM) {
    const int slot = find_name(REPORT_NAMES, name);
    if (!handle || !values || slot < 0) return fail(BAD_ARGUMENT, "an argument is null, or the rule has no such report");
    const i64 length = slot < MODEL_REPORTS ? 1 : opened(handle)->member_count;
    return count == length ? opened(handle)->read_report(slot, values, stream) : fail(BAD_ARGUMENT, "the count for `%s` must be %lld", name, length);
}

PUBLIC int API(_updated)(API()* handle, int* updated AND_STREAM) {
    return handle && updated ? opened(handle)->read_updated(*updated, stream) : fail(BAD_ARGUMENT, "an argument is null");
}

}  // namespace OPTGEN_NAMESPACE::host

// optgen replaces this file only while it is unedited: 00c4628637759210
