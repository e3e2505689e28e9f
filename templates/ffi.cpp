// Lets XLA call optgen's kernels, through its foreign function interface. It knows no rule: Python lays each step out,
// and this file puts the buffers' addresses in and launches. The build defines THREADS, SMALL_UPLOAD and LARGE_UPLOAD.

#include <dlfcn.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace {

namespace ffi = xla::ffi;
using i64 = int64_t;
using Words = std::vector<i64>;

struct Launch {
    i64 kernel, first, count, arguments[3];
};

// The buffers are the block of tables, then the call's results, then its arguments.
struct Relocation {
    i64 word, buffer;
};

// One step, as ffi_handler.py lays it out. The fields are in the order in which that file lists them.
struct Plan {
    const i64* words;  // the kernels' Step, and then the start of the block
    i64 word_count, step_words, block_words;
    const Relocation* relocations;  // the words that are offsets into a buffer
    i64 relocation_count;
    const Launch* launches;
    i64 launch_count, setup_count;  // a block needs the first `setup_count` launches only once
    const char* const* kernels;     // CUDA: the name for each launch
    void* code;                     // optgen_run, or the image of a CUDA module
    i64 threads;                    // how many the CPU's kernels use
};

struct Failure {
    std::string message;
};

std::mutex plans_lock;
std::map<i64, Plan> plans;

const Plan& plan_of(i64 key) {
    const std::lock_guard<std::mutex> guard(plans_lock);
    const auto found = plans.find(key);
    if (found == plans.end()) throw Failure{"this step was compiled by another process: lower it again, or use jax.export"};
    return found->second;
}

Words relocated(const Plan& plan, void* block, ffi::RemainingArgs arguments, ffi::RemainingRets results) {
    Words buffers = {i64(block)}, words(plan.words, plan.words + plan.word_count);
    for (size_t i = 0; i < results.size(); ++i) buffers.push_back(i64(results.get<ffi::AnyBuffer>(i).value()->untyped_data()));
    for (size_t i = 0; i < arguments.size(); ++i) buffers.push_back(i64(arguments.get<ffi::AnyBuffer>(i).value().untyped_data()));
    for (i64 i = 0; i < plan.relocation_count; ++i) words[plan.relocations[i].word] += buffers[plan.relocations[i].buffer];
    return words;
}

template <class Body> ffi::Error reporting(Body body) {
    try {
        body();
        return ffi::Error::Success();
    } catch (const Failure& failure) {
        return ffi::Error::Internal("optgen: " + failure.message);
    } catch (const std::exception& error) {
        return ffi::Error::Internal(std::string("optgen: ") + error.what());
    }
}

// ---- The CPU. Each call has a block of its own, since XLA may run several at once.

ffi::Error step_on_cpu(i64 key, ffi::RemainingArgs arguments, ffi::RemainingRets results) {
    return reporting([&] {
        const Plan& plan = plan_of(key);
        Words block(plan.block_words);
        const Words words = relocated(plan, block.data(), arguments, results);
        std::copy(words.begin() + plan.step_words, words.end(), block.begin());
        using Run = void(const void* step, const Launch*, i64 count, int threads);
        reinterpret_cast<Run*>(plan.code)(words.data(), plan.launches, plan.launch_count, int(plan.threads));
    });
}

// ---- CUDA

template <class Function> Function* driver_function(const char* name) {
    using Find = int(const char*, void**, int version, uint64_t flags, int* status);
    static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
    static Find* const find = library ? reinterpret_cast<Find*>(dlsym(library, "cuGetProcAddress_v2")) : nullptr;
    void* function = nullptr;
    if (!find || find(name, &function, 12000, 0, nullptr) || !function) throw Failure{std::string("the CUDA driver lacks ") + name};
    return reinterpret_cast<Function*>(function);
}

// The arguments must have exactly the types that the driver declares; its handles are all pointers.
template <const char* NAME, class... Arguments> void driver(Arguments... arguments) {
    static const auto function = driver_function<int(Arguments...)>(NAME);
    if (const int status = function(arguments...)) {
        const char* reason = nullptr;
        driver_function<int(int, const char**)>("cuGetErrorString")(status, &reason);
        throw Failure{std::string(NAME) + " failed with error " + std::to_string(status) + ": " + (reason ? reason : "unknown")};
    }
}

#define NAMED(name) constexpr char name[] = #name;
NAMED(cuCtxPopCurrent) NAMED(cuCtxPushCurrent) NAMED(cuLaunchKernel) NAMED(cuMemAlloc)
NAMED(cuModuleGetFunction) NAMED(cuModuleLoadData) NAMED(cuStreamGetCtx)

void launch(void* function, i64 blocks, void* stream, const void* first, const void* second = nullptr) {
    const void* arguments[] = {first, second};
    driver<cuLaunchKernel>(function, unsigned(blocks), 1u, 1u, unsigned(THREADS), 1u, 1u, 0u, stream, &arguments[0], (void**)nullptr);
}

// A plan's tables on one stream. They stay on the device, so a step sends only the words that have changed: in a loop,
// where XLA keeps its buffers in place, none.
struct Resident {
    std::vector<void*> functions;
    void *small_upload, *large_upload;
    i64* block = nullptr;
    Words sent;

    void load(const Plan& plan, void* context) {
        static std::map<std::pair<void*, void*>, void*> modules;
        void*& module = modules[{context, plan.code}];
        if (!module) driver<cuModuleLoadData>(&module, plan.code);
        functions.resize(plan.launch_count);
        for (i64 i = 0; i < plan.launch_count; ++i) driver<cuModuleGetFunction>(&functions[i], module, plan.kernels[i]);
        driver<cuModuleGetFunction>(&small_upload, module, ("optgen_upload_" + std::to_string(SMALL_UPLOAD)).c_str());
        driver<cuModuleGetFunction>(&large_upload, module, ("optgen_upload_" + std::to_string(LARGE_UPLOAD)).c_str());
        driver<cuMemAlloc>(&block, size_t(plan.block_words) * sizeof(i64));
    }

    void send(const Words& words, i64 start, const Words& before, void* stream) {
        const auto is_there = [&](i64 word) { return !before.empty() && before[word] == words[word]; };
        for (i64 first = start, size = words.size(); first < size; ++first) {
            if (is_there(first)) continue;
            i64 end = std::min(first + LARGE_UPLOAD, size);
            while (is_there(end - 1)) --end;
            i64 upload[2 + LARGE_UPLOAD] = {i64(block + first - start), end - first};
            std::copy(&words[first], words.data() + end, upload + 2);
            launch(end - first > SMALL_UPLOAD ? large_upload : small_upload, (end - first + THREADS - 1) / THREADS, stream, upload);
            first = end - 1;
        }
    }

    void step(const Plan& plan, Words words, void* stream) {
        Words before;
        before.swap(sent);  // After a failure, nothing counts as sent.
        send(words, plan.step_words, before, stream);
        for (i64 i = before.empty() ? 0 : plan.setup_count; i < plan.launch_count; ++i)
            launch(functions[i], plan.launches[i].count, stream, words.data(), &plan.launches[i]);
        sent.swap(words);
    }
};

ffi::Error step_on_cuda(void* stream, i64 key, ffi::RemainingArgs arguments, ffi::RemainingRets results) {
    static std::mutex lock;  // It keeps two threads' steps on one stream from interleaving.
    static std::map<std::pair<i64, void*>, Resident> residents;
    void* context = nullptr;
    ffi::Error error = reporting([&] {
        driver<cuStreamGetCtx>(stream, &context);
        driver<cuCtxPushCurrent>(context);
    });
    if (error.failure()) return error;
    error = reporting([&] {
        const Plan& plan = plan_of(key);
        const std::lock_guard<std::mutex> guard(lock);
        Resident& resident = residents[{key, stream}];
        if (!resident.block) resident.load(plan, context);
        resident.step(plan, relocated(plan, resident.block, arguments, results), stream);
    });
    const ffi::Error popped = reporting([&] { driver<cuCtxPopCurrent>(&context); });
    return error.failure() ? error : popped;
}

}  // namespace

// Records a plan under its key. What the plan points to must never be freed.
extern "C" void optgen_register(i64 key, const void* plan) {
    const std::lock_guard<std::mutex> guard(plans_lock);
    plans.emplace(key, *static_cast<const Plan*>(plan));
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(optgen_step_cpu, step_on_cpu, ffi::Ffi::Bind().Attr<i64>("key").RemainingArgs().RemainingRets());

// This is not declared fit for command buffers, since a replay would rewrite the tables behind `Resident::sent`.
XLA_FFI_DEFINE_HANDLER_SYMBOL(optgen_step_cuda, step_on_cuda,
                              ffi::Ffi::Bind().Ctx<ffi::PlatformStream<void*>>().Attr<i64>("key").RemainingArgs().RemainingRets());
