// ---- A block's threads, and the functions that a GPU has built in

namespace emulator {

UNWATCHED inline void yield() {
    if (!_setjmp(machine.fibers[machine.thread.x].context)) _longjmp(machine.scheduler, 1);
}

UNWATCHED inline void serve() {
    for (;;) {
        yield();
        machine.body();
        machine.fibers[machine.thread.x].is_done = true;
    }
}

UNWATCHED inline void start_fibers() {
    for (machine.thread.x = 0; machine.thread.x < THREADS; ++machine.thread.x) {
        ucontext_t context;
        getcontext(&context);
        context.uc_stack = {machine.stacks[machine.thread.x], 0, STACK_BYTES};
        makecontext(&context, serve, 0);
        if (!_setjmp(machine.scheduler)) setcontext(&context);
    }
}

// Gives every lane in the mask what each of them offered, once all have come.
UNWATCHED inline const unsigned long long* exchange(unsigned mask, unsigned long long offered) {
    Fiber *const warp = machine.fibers + machine.thread.x / WARP * WARP, &self = machine.fibers[machine.thread.x];
    if (!(mask >> machine.thread.x % WARP & 1)) machine.fault = BAD_MASK;
    self.offered = offered, self.waits_for = mask;
    unsigned long long offers[WARP] = {};
    for (unsigned lane = 0; lane < WARP; ++lane) {
        if (!(mask >> lane & 1)) continue;
        if (warp[lane].waits_for != mask) return yield(), self.received;
        offers[lane] = warp[lane].offered;
    }
    for (unsigned lane = 0; lane < WARP; ++lane)
        if (mask >> lane & 1) memcpy(warp[lane].received, offers, sizeof offers), warp[lane].waits_for = 0;
    return yield(), self.received;
}

UNWATCHED __attribute__((noinline)) inline void resume(Fiber& fiber) {
    if (!_setjmp(machine.scheduler)) _longjmp(fiber.context, 1);
}

UNWATCHED inline void run_block(bool is_reversed) {
    for (Fiber& fiber : machine.fibers) {
        fiber.is_done = fiber.is_at_barrier = false, fiber.waits_for = 0;
        memset(fiber.syncs, 0, sizeof fiber.syncs);
    }
    for (machine.barriers = 0;;) {
        unsigned resumed = 0, done = 0, at_barrier = 0;
        for (unsigned turn = 0; turn < THREADS; ++turn) {
            Fiber& fiber = machine.fibers[machine.thread.x = is_reversed ? THREADS - 1 - turn : turn];
            if (!fiber.is_done && !fiber.waits_for && !fiber.is_at_barrier) resume(fiber), ++resumed;
            if (machine.fault) return;  // After a race, a kernel's indices may be anything.
            done += fiber.is_done, at_barrier += fiber.is_at_barrier;
        }
        if (done == THREADS) return;
        if (at_barrier < THREADS && !resumed) return void(machine.fault = DEADLOCK);
        if (at_barrier < THREADS) continue;
        for (Fiber& fiber : machine.fibers) fiber.is_at_barrier = false;
        ++machine.barriers;
    }
}

}  // namespace emulator

#define threadIdx emulator::machine.thread
#define blockIdx emulator::machine.block

template <class T> UNWATCHED inline T __shfl_sync(unsigned mask, T value, int lane) {
    unsigned long long word = 0;
    memcpy(&word, &value, sizeof value);
    if (!(mask >> lane & 1)) emulator::machine.fault = emulator::BAD_MASK;
    memcpy(&value, emulator::exchange(mask, word) + lane, sizeof value);
    return value;
}
template <class T> inline T __shfl_xor_sync(unsigned mask, T value, int distance) {
    return __shfl_sync(mask, value, threadIdx.x % emulator::WARP ^ distance);
}
template <class T> inline T __shfl_up_sync(unsigned mask, T value, unsigned distance) {
    const unsigned lane = threadIdx.x % emulator::WARP;
    return __shfl_sync(mask, value, lane < distance ? lane : lane - distance);
}
UNWATCHED inline unsigned __ballot_sync(unsigned mask, bool holds) {
    const unsigned long long* offers = emulator::exchange(mask, holds);
    unsigned lanes = 0;
    for (unsigned lane = 0; lane < emulator::WARP; ++lane) lanes |= unsigned(offers[lane]) << lane;
    return lanes & mask;
}
inline bool __any_sync(unsigned mask, bool holds) { return __ballot_sync(mask, holds); }
UNWATCHED inline void __syncwarp() {
    unsigned short* const syncs = emulator::machine.fibers[threadIdx.x].syncs;
    const unsigned long long* const counts = emulator::exchange(0xFFFFFFFFu, syncs[threadIdx.x % emulator::WARP] + 1);
    for (unsigned lane = 0; lane < emulator::WARP; ++lane) syncs[lane] = counts[lane];
}
UNWATCHED inline void __syncthreads() { emulator::machine.fibers[threadIdx.x].is_at_barrier = true, emulator::yield(); }
UNWATCHED inline int __popc(unsigned x) { return x ? 1 + __popc(x & (x - 1)) : 0; }
inline int __ffs(unsigned x) { return __builtin_ffs(x); }
UNWATCHED inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    unsigned result = 0;
    for (int k = 0; k < 4; ++k) result |= (((unsigned long long)high << 32 | low) >> 8 * (selector >> 4 * k & 7) & 0xFF) << 8 * k;
    return result;
}
UNWATCHED inline void atomicAdd(unsigned* address, unsigned value) {
    emulator::watch(address, sizeof value, emulator::READ);  // It races with a plain write, but not with its own kind.
    *address += value;
}
template <class T> UNWATCHED inline void announce(volatile T* address, T value) { *address = value; }

inline float quick_sqrt(float x) { return sqrtf(x); }

// Like a GPU's, this flushes subnormals and is up to a unit off: it rounds toward zero.
inline float quick_reciprocal(float x) {
    const auto flushed = [](float y) { return fabsf(y) < 0x1p-126f ? y * 0 : y; };
    return flushed(__builtin_bit_cast(double, __builtin_bit_cast(unsigned long long, 1.0 / flushed(x)) >> 29 << 29));
}
