// ---- 8-bit state: BLOCK consecutive elements share one scale

#define FOR_BLOCKS(block, count) for (int block = 0, blocks = (count) / BLOCK; block < blocks; ++block)
#define FOR_BLOCK_LANES(lane, block) SIDE_BY_SIDE for (int lane = block * BLOCK; lane < block * BLOCK + BLOCK; ++lane)

template <class T, int> struct Scales {
    const T* first;

    INLINE const T* data() const { return first; }
};

template <class T, int WIDTH> INLINE void read_scales(Scales<T, WIDTH>& loaded, Array<T> scales, const Place& at) {
    loaded.first = scales.data + u64(at.index) / BLOCK;
}

template <int, class T> INLINE void write_scale(Array<T> scales, const Place& at, int block, u32 scale) {
    scales.data[u64(at.index) / BLOCK + block] = T(scale);
}

INLINE void block_max(u32* tops, const u32* lanes, int count) {
    FOR_BLOCKS(block, count) {
        u32 top = 0;
#pragma omp simd reduction(max : top)
        for (int lane = 0; lane < BLOCK; ++lane) top = lanes[block * BLOCK + lane] > top ? lanes[block * BLOCK + lane] : top;
        tops[block] = top;
    }
}
