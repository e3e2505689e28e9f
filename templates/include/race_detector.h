// ---- The race detector
//
// The compiler's thread sanitizer calls a hook before every access. For each two bytes, a cell remembers the last
// write and two reads. Two accesses race if one is a write, and no barrier lies between them. Addresses that
// share a cell make it forget, so the detector may miss a race, but never invents one.

namespace emulator {

extern "C" char __bss_start __attribute__((visibility("hidden"))), _end __attribute__((visibility("hidden")));

enum Kind { READ, WRITE };

struct Access {
    unsigned block;  // counted from 1; 0 for no access
    unsigned short barriers;
    unsigned char thread, syncs;
};

struct Cell {
    unsigned long key;
    Access write, reads[2];
};

constexpr unsigned long SHARED_CELLS = 1 << 16, GLOBAL_CELLS = (1 << 22) - 3;

UNWATCHED inline void check(const Access& earlier, const Access& now) {
    if (!earlier.block) return;
    if (earlier.block != now.block) return void(machine.fault = BLOCKS_RACE);
    if (earlier.barriers != now.barriers || earlier.thread == now.thread) return;
    const unsigned char known = machine.fibers[now.thread].syncs[earlier.thread % WARP];
    if (earlier.thread / WARP != now.thread / WARP || known == earlier.syncs) machine.fault = THREADS_RACE;
}

UNWATCHED inline bool is_private(const void* pointer) {
    return (unsigned long)((const char*)pointer - (const char*)&machine) < sizeof machine || !machine.cells;
}

UNWATCHED inline void watch(const void* pointer, unsigned long size, Kind kind) {
    if (is_private(pointer)) return;
    const bool is_shared = pointer >= &__bss_start && pointer < &_end;
    const unsigned thread = machine.thread.x;
    const Access now = {machine.block.x + 1, (unsigned short)machine.barriers, (unsigned char)thread, (unsigned char)machine.fibers[thread].syncs[thread % WARP]};
    for (unsigned long key = (unsigned long)pointer / 2; key <= ((unsigned long)pointer + size - 1) / 2; ++key) {
        Cell& cell = machine.cells[is_shared ? key % SHARED_CELLS : SHARED_CELLS + key % GLOBAL_CELLS];
        if (cell.key != key || (is_shared && cell.write.block != now.block)) cell = {key};
        if (is_shared && kind == READ && !cell.write.block) machine.fault = UNWRITTEN;
        check(cell.write, now);
        if (kind == WRITE) {
            check(cell.reads[0], now), check(cell.reads[1], now);
            cell.write = now;
        } else {
            // Two different readers are kept, so that one is left to race with when the other writes.
            if (cell.reads[1].block != now.block || cell.reads[1].thread != now.thread) cell.reads[0] = cell.reads[1];
            cell.reads[1] = now;
        }
    }
}

// A GPU faults on an access that is not aligned to its own size.
UNWATCHED inline void watch_aligned(const void* pointer, unsigned long size, Kind kind) {
    if ((unsigned long)pointer % size) machine.fault = MISALIGNED;
    watch(pointer, size, kind);
}

#define ACCESS_HOOKS(name, kind, size, check) \
    UNWATCHED void __tsan_##name##size(void* pointer) { if (!is_private(pointer)) check(pointer, size, kind); } \
    UNWATCHED void __tsan_unaligned_##name##size(void* pointer) { watch(pointer, size, kind); }
#define HOOKS(name, kind) \
    ACCESS_HOOKS(name, kind, 1, watch_aligned) ACCESS_HOOKS(name, kind, 2, watch_aligned) ACCESS_HOOKS(name, kind, 4, watch_aligned) \
    ACCESS_HOOKS(name, kind, 8, watch_aligned) ACCESS_HOOKS(name, kind, 16, watch) \
    UNWATCHED void __tsan_##name##_range(void* pointer, unsigned long size) { watch(pointer, size, kind); }

extern "C" {
UNWATCHED void __tsan_init() {}
HOOKS(read, READ)
HOOKS(write, WRITE)

// Only Clang calls these, and the hooks for unaligned accesses.
UNWATCHED void __tsan_func_entry(void*) {}
UNWATCHED void __tsan_func_exit() {}
UNWATCHED void* __tsan_memcpy(void* to, const void* from, unsigned long size) { return memcpy(to, from, size); }
UNWATCHED void* __tsan_memmove(void* to, const void* from, unsigned long size) { return memmove(to, from, size); }
UNWATCHED void* __tsan_memset(void* to, int from, unsigned long size) { return memset(to, from, size); }
}

}  // namespace emulator
