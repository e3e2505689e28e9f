// ---- 8-bit state: a team of threads holds a block, and only its first thread reads and writes the block's scale

#define FOR_BLOCKS(block, count) if (constexpr int block = 0; true)
#define FOR_BLOCK_LANES(lane, block) FOR_LANES(lane, WIDTH, 0)

template <class T, int WIDTH> struct Scales {
    u32 scale;

    struct Shared {
        u32 scale;
        INLINE u32 operator[](int) const { return scale; }
    };
    INLINE Shared data() const { return {__shfl_sync(team_mask(BLOCK / WIDTH), scale, int(threadIdx.x % WARP) & -(BLOCK / WIDTH))}; }
};

template <class T, int WIDTH> INLINE void read_scales(Scales<T, WIDTH>& loaded, Array<T> scales, const Place& at) {
    loaded.scale = threadIdx.x % (BLOCK / WIDTH) ? 0 : scales.data[u64(at.index) / BLOCK];
}

template <int WIDTH, class T> INLINE void write_scale(Array<T> scales, const Place& at, int, u32 scale) {
    if (threadIdx.x % (BLOCK / WIDTH) == 0) scales.data[u64(at.index) / BLOCK] = T(scale);
}

template <int WIDTH> INLINE void block_max(u32* top, const u32 (&lanes)[WIDTH], int) {
    *top = 0;
    FOR_LANES(lane, WIDTH, WIDTH) *top = maximum(*top, lanes[lane]);
#pragma unroll
    for (int distance = 1; distance < BLOCK / WIDTH; distance *= 2)
        *top = maximum(*top, __shfl_xor_sync(team_mask(BLOCK / WIDTH), *top, distance));
}

// With so few bytes to move, exact arithmetic would set the pace. These are good to 2 units in the last place.
#ifdef __CUDA_ARCH__
INLINE float quick_sqrt(float x) {
    asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
    return x;
}
INLINE float quick_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
#elif !defined(OPTGEN_EMULATED)  // nvcc's pass for the host only parses these
INLINE float quick_sqrt(float x) { return sqrt(x); }
INLINE float quick_reciprocal(float x) { return 1 / x; }
#endif

// The reciprocal flushes subnormals, so both numbers are scaled first, by a power of two near 1 / sqrt(|y|). That
// takes x halfway to the result, so it cannot overflow or lose bits unless the result does.
INLINE float quick_divide(float x, float y) {
    const float scale = from_pattern<float>(((~pattern(y) & 0x7F000000u) >> 1) + (63u << 23));
    return x * scale * quick_reciprocal(y * scale);
}
