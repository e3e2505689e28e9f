// ---- The emulated machine

#define OPTGEN_EMULATED
#define __device__
#define __global__ __attribute__((visibility("default")))
#define __grid_constant__
#define __shared__ static
#define __forceinline__ inline
#undef __noinline__
#define __noinline__
#define __launch_bounds__(threads, blocks)

// The emulator's own code is hidden from the race detector, and optimized.
#define UNWATCHED __attribute__((no_sanitize("thread"), optimize("O2")))

namespace emulator {

constexpr unsigned STACK_BYTES = 1 << 17;  // Clang copies the largest upload twice.
enum Fault { NONE, DEADLOCK, MISALIGNED, BAD_MASK, THREADS_RACE, BLOCKS_RACE, UNWRITTEN };

struct Fiber {
    jmp_buf context;
    bool is_done;
    unsigned waits_for;  // a mask of its warp's lanes; 0 when it can run
    bool is_at_barrier;
    unsigned long long offered, received[WARP];
    unsigned short syncs[WARP];  // how many calls of __syncwarp each lane of its warp is known to have made
};

// All of the emulator's variables. Any other static memory is a kernel's shared memory.
static struct {
    struct { unsigned x; } thread, block;
    Fiber fibers[THREADS];
    jmp_buf scheduler;
    void* kernel;
    void** arguments;
    void (*body)();  // calls `kernel` with `arguments`
    struct Cell* cells;  // the race detector's, during a launch
    Fault fault;
    bool has_fibers;
    unsigned barriers;  // how many this block has passed
    char stacks[THREADS][STACK_BYTES];
} machine;

}  // namespace emulator
