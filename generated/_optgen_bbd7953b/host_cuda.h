// ---- A GPU, as the host code uses a device. A function that returns an int returns 0 or an error's code.

// Fills memory. The launch's arguments are an address, a word, and how many times to write it there.
KERNEL(4) fill_words(const Step, const Launch launch) {
    const i64 first = i64(blockIdx.x) * 64 * THREADS + threadIdx.x;
    FOR_LANES(turn, 64, 0) if (first + turn * THREADS < launch.arguments[2]) ((i64*)launch.arguments[0])[first + turn * THREADS] = launch.arguments[1];
}

inline int checked(cudaError_t status) { return status ? fail(OPTGEN_NAME(cuda_failed), "CUDA failed: %s", cudaGetErrorString(status)) : 0; }

template <class... Arguments> int launch(void (*kernel)(Arguments...), i64 blocks, void* stream, const Arguments&... arguments) {
    if (blocks >> 31) return fail(BAD_ARGUMENT, "the step needs more CUDA blocks than a launch can have");
    void* addresses[] = {(void*)&arguments...};
    return blocks ? checked(cudaLaunchKernel(kernel, unsigned(blocks), THREADS, addresses, 0, cudaStream_t(stream))) : 0;
}

struct Device {
    i64* status;  // the kernels' Step::status, in host memory that they can write
    int number;

    int open(const Options&) {
        TRY(checked(cudaGetDevice(&number)));
        TRY(checked(cudaHostAlloc((void**)&status, 16, cudaHostAllocMapped)));
        return status[0] = status[1] = 0;
    }
    void close() { if (status) cudaFreeHost(status); }
    int wait() { return checked(cudaDeviceSynchronize()); }

    int check() {
        int current;
        TRY(checked(cudaGetDevice(&current)));
        return current == number ? 0 : fail(BAD_ARGUMENT, "the optimizer is on device %d, but device %d is current", number, current);
    }

    // A failure is cleared, or the caller's next check of cudaGetLastError would take it for its own.
    static void* allocate(void*, size_t bytes) {
        void* address;
        return cudaMalloc(&address, bytes) ? (cudaGetLastError(), nullptr) : address;
    }
    static void release(void*, void* address) { cudaFree(address); }

    static Kernel sort_kernel([[maybe_unused]] const char* name) {
#if OPTGEN_SPARSE
#define NAMED(kernel) if (!strcmp(name, #kernel)) return optgen_##kernel;
        NAMED(sort_tiles) NAMED(join_tiles) NAMED(count) NAMED(scan) NAMED(scatter) NAMED(merge)
#endif
        return nullptr;
    }

    template <int WORDS> static int upload(void (*kernel)(Upload<WORDS>), i64* target, const i64* source, i64 count, void* stream) {
        for (i64 done = 0; done < count; done += WORDS) {
            Upload<WORDS> part = {target + done, min(count - done, WORDS), {}};
            memcpy(part.words, source + done, 8 * part.count);
            TRY(launch(kernel, ceil_div(part.count, THREADS), stream, part));
        }
        return 0;
    }

    int write(void* target, const void* source, i64 bytes, void* stream) {
        if (bytes <= i64(sizeof(Upload<496>::words))) return upload(optgen_upload_496, (i64*)target, (const i64*)source, bytes / 8, stream);
        return upload(optgen_upload_4088, (i64*)target, (const i64*)source, bytes / 8, stream);
    }

    int read(void* target, const void* source, i64 bytes, void* stream) {
        TRY(checked(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToHost, cudaStream_t(stream))));
        return checked(cudaStreamSynchronize(cudaStream_t(stream)));
    }

    int index(const Step& step, i64 chunks, void* stream) { return launch(optgen_index, ceil_div(chunks, THREADS), stream, step, Launch{0, 0, 0, {chunks}}); }
    int fill(void* target, u64 word, i64 count) { return launch(fill_words, ceil_div(count, 64 * THREADS), nullptr, Step{}, Launch{0, 0, 0, {i64(target), i64(word), count}}); }

    int run(const Step& step, const Launch* launches, i64 count, i64, void* stream) {
        for (i64 done = 0; done < count; ++done) TRY(launch(Kernel(launches[done].kernel), launches[done].count, stream, step, launches[done]));
        return 0;
    }
};

// optgen replaces this file only while it is unedited: a3a786cedbfcf0b4
