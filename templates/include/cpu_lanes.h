// ---- Lanes: up to WIDTH elements, in their own array where they are consecutive and gathered where they are not

// Bytes are always gathered, into words, since a block of them would not fill the widest vectors.
template <class T, int WIDTH> struct Lanes {
    using Held = decltype(held<T>(0u));
    Held* elements;
    alignas(64) Held gathered[WIDTH];

    INLINE Held* data() { return elements; }
    INLINE Held* own() { return elements = gathered; }
    INLINE Held* destination(Array<T> array, i64 index) { return is_strided(array.layout) || sizeof(T) == 1 ? own() : elements = (Held*)array.data + index; }
};

template <class T, int WIDTH> using Loaded = Lanes<T, WIDTH>;

template <class T> INLINE void prefetch(const T* first, int count) {
    for (const T* line = first; line < first + count; line += 64 / sizeof(T)) __builtin_prefetch(line);
}

template <class T> INLINE void fetch(Array<T> array, i64 index, const Place& at) {
    prefetch(array.data + index, is_strided(array.layout) ? 0 : at.count);
}

// The CPU has no separate fast path. Its flag marks a read for later, which only asks the cache for the elements.
template <bool LATER, class T, int WIDTH> INLINE void read(Lanes<T, WIDTH>& lanes, Array<T> array, i64 index, const Place& at) {
    auto* const elements = lanes.destination(array, index);
    if (LATER) fetch(array, index, at);
    else if (is_strided(array.layout)) for_offsets<WIDTH>(array.layout, index, at, [&](int lane, i64 offset) { elements[lane] = array.data[offset]; });
    else if (sizeof(T) == 1) FOR_LANES(lane, WIDTH, at.count) elements[lane] = array.data[index + lane];
}

template <bool, class T, int WIDTH> INLINE void write(Lanes<T, WIDTH>& lanes, Array<T> array, i64 index, const Place& at) {
    if (is_strided(array.layout)) for_offsets<WIDTH>(array.layout, index, at, [&](int lane, i64 offset) { array.data[offset] = lanes.gathered[lane]; });
    else if (sizeof(T) == 1) FOR_LANES(lane, WIDTH, at.count) array.data[index + lane] = T(lanes.gathered[lane]);
}

template <class T, int WIDTH, class Lane> INLINE void fill(Lanes<T, WIDTH>& lanes, int count, Lane value_at) {
    T* const own = lanes.own();
    FOR_LANES(lane, WIDTH, count) own[lane] = value_at(lane);
}

// The C library's vector and scalar functions round differently. So every lane takes this one loop, which is padded
// to whole vectors and has no scalar tail.
template <class real, int WIDTH, class Function> OUTLINE void map_lanes(real (&x)[WIDTH], real (&y)[WIDTH], int count, Function function) {
    constexpr int WIDEST = 64 / sizeof(real);
    for (int lane = count; lane % WIDEST; ++lane) x[lane] = y[lane] = 1;
    for (int first = 0; first < count; first += WIDEST) {
#pragma omp simd
        for (int lane = 0; lane < WIDEST; ++lane) x[first + lane] = function(x[first + lane], y[first + lane]);
    }
}
