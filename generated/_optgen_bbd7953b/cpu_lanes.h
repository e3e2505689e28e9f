// ---- Lanes: up to WIDTH elements, in their own array where they are consecutive and gathered where they are not

// Bytes are always gathered, into words, since a block of them would not fill the widest vectors. So are halves that
// an instruction converts.
template <class T, int WIDTH> struct Lanes {
    using Held = decltype(held<T>(0u));
    Held* elements;
    alignas(64) Held gathered[WIDTH];

    INLINE Held* data() { return elements; }
    INLINE Held* own() { return elements = gathered; }
    INLINE Held* destination(Array<T> array, i64 index) { return is_strided(array.layout) || sizeof(T) != sizeof(Held) ? own() : elements = (Held*)array.data + index; }
};

template <class T, int WIDTH> using Loaded = Lanes<T, WIDTH>;

template <class T> INLINE auto to_lane(T stored) {
    if constexpr (IS_CONVERTED<T>) return widen(stored);
    else return stored;
}

template <class T, class Held> INLINE T from_lane(Held lane) {
    if constexpr (IS_CONVERTED<T>) return encode<T>(lane);
    else return T(lane);
}

// GCC does not use the instructions for halves by itself, and their header would take longer to compile than the rule.
typedef float EightFloats __attribute__((vector_size(32), aligned(4), may_alias));
typedef short EightHalves __attribute__((vector_size(16), aligned(2), may_alias));

template <class T, class Held> INLINE void widen_lanes(Held* lanes, const T* stored, int count) {
#ifdef __F16C__
    if constexpr (IS_CONVERTED<T>)
        for (; count >= 8; count -= 8, lanes += 8, stored += 8) asm("vcvtph2ps %1, %0" : "=x"(*(EightFloats*)lanes) : "xm"(*(const EightHalves*)stored));
#endif
    FOR_LANES(lane, 0, count) lanes[lane] = to_lane(stored[lane]);
}

template <class T, class Held> INLINE void narrow_lanes(T* stored, const Held* lanes, int count) {
#ifdef __F16C__
    if constexpr (IS_CONVERTED<T>)
        for (; count >= 8; count -= 8, lanes += 8, stored += 8) asm("vcvtps2ph $0, %1, %0" : "=x"(*(EightHalves*)stored) : "x"(*(const EightFloats*)lanes));
#endif
    FOR_LANES(lane, 0, count) stored[lane] = from_lane<T>(lanes[lane]);
}

template <class T> INLINE void prefetch(const T* first, int count) {
    for (int done = 0; done < count; done += 64 / sizeof(T)) __builtin_prefetch(first + done);
}

template <class T> INLINE void fetch(Array<T> array, i64 index, const Place& at) {
    prefetch(array.data + index, is_strided(array.layout) ? 0 : at.count);
}

// The CPU has no separate fast path. Its flag marks a read for later, which only asks the cache for the elements.
template <bool LATER, class T, int WIDTH> INLINE void read(Lanes<T, WIDTH>& lanes, Array<T> array, i64 index, const Place& at) {
    auto* const elements = lanes.destination(array, index);
    if (LATER) fetch(array, index, at);
    else if (is_strided(array.layout)) for_offsets<WIDTH>(array.layout, index, at, [&](int lane, i64 offset) { elements[lane] = to_lane(array.data[offset]); });
    else if constexpr (sizeof(T) != sizeof(*elements)) widen_lanes(elements, array.data + index, at.count);
}

template <bool, class T, int WIDTH> INLINE void write(Lanes<T, WIDTH>& lanes, Array<T> array, i64 index, const Place& at) {
    if (is_strided(array.layout)) for_offsets<WIDTH>(array.layout, index, at, [&](int lane, i64 offset) { array.data[offset] = from_lane<T>(lanes.gathered[lane]); });
    else if constexpr (sizeof(T) != sizeof(*lanes.gathered)) narrow_lanes(array.data + index, lanes.gathered, at.count);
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

// optgen replaces this file only while it is unedited: 6b1dbebc4fc6908a
