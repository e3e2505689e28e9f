// ---- The CPU, as the host code uses a device. A function that returns an int returns 0 or an error's code.

struct Device {
    i64 words[2], *status;  // `status` is the kernels' Step::status
    int threads;

    int open(const Options& options) { return status = words, threads = options.threads, 0; }
    void close() {}
    int check() { return 0; }
    int wait() { return 0; }
    static void* allocate(void*, size_t bytes) { return malloc(bytes); }
    static void release(void*, void* address) { free(address); }
    static Kernel sort_kernel(const char*) { return i64(STAGES.size()); }

    int write(void* target, const void* source, i64 bytes, void*) { return memcpy(target, source, bytes), 0; }
    int read(void* target, const void* source, i64 bytes, void*) { return memcpy(target, source, bytes), 0; }
    int index(const Step&, i64, void*) { return 0; }

    int fill(void* target, u64 word, i64 count) {
        for (i64 done = 0; done < count; ++done) memcpy((u64*)target + done, &word, 8);
        return 0;
    }

    int run(const Step& step, const Launch* launches, i64 count, [[maybe_unused]] i64 elements, void*) {
#ifdef _OPENMP
        return optgen_run(&step, launches, count, int(min(threads ? threads : optgen_threads(), most_threads(elements)))), 0;
#else
        return optgen_run(&step, launches, count, 1), 0;
#endif
    }
};

// optgen replaces this file only while it is unedited: 05f72555bb57e25d
