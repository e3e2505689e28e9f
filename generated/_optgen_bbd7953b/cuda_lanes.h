// ---- Lanes: one thread's WIDTH elements, in registers
//
// They move as vectors of up to 16 bytes where their array allows that, and else one by one. FAST says that all do.

template <class T, int WIDTH> struct Lanes {
    decltype(held<T>(0u)) elements[WIDTH];

    INLINE auto* own() { return elements; }
    INLINE auto* destination(Array<T>, i64) { return elements; }
};

// Takes a byte from a word, and extends it. It is in PTX, or the compiler would take it out anew for each use.
template <class T> INLINE u32 byte_of(u32 word, int index) {
#ifdef __CUDA_ARCH__
    asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "r"(T(-1) < 0 ? 0x8880 + 0x1111 * index : 0x4440 + index));
    return word;
#else
    return T(word >> 8 * index);
#endif
}

// These pack neighbouring narrow elements into a word.
INLINE u32 word_of(const u32* bytes) {
    return __byte_perm(__byte_perm(bytes[0], bytes[1], 0x40), __byte_perm(bytes[2], bytes[3], 0x40), 0x5410);
}
template <class T> INLINE u32 word_of(const T* halves) { return u32((unsigned short)halves[1]) << 16 | (unsigned short)halves[0]; }

// Loaded lanes stay packed until they are used, since unpacking them would wait for the load.
template <class T, int WIDTH> struct Loaded {
    static constexpr int WORDS = sizeof(T) * WIDTH / 4, VECTOR = WORDS < 4 ? WORDS : 4;
    u32 words[WORDS];

    INLINE const Loaded& data() const { return *this; }

    INLINE auto operator[](int lane) const {
        if constexpr (sizeof(T) >= 4) return bit_cast<Lanes<T, WIDTH>>(*this).elements[lane];
        else if constexpr (sizeof(T) == 2) return T(words[lane / 2] >> lane % 2 * 16);
        else return byte_of<T>(words[lane / 4], lane % 4);
    }

    INLINE void pack(const Lanes<T, WIDTH>& lanes) {
        if constexpr (sizeof(T) >= 4) {
            *this = bit_cast<Loaded>(lanes);
        } else {
            FOR_LANES(k, WORDS, 0) words[k] = word_of(lanes.elements + k * 4 / sizeof(T));
        }
    }
};

// These move whole vectors. They are in PTX, since the compiler splits an access whose lanes are narrower than a word.
#ifdef __CUDA_ARCH__
template <int COUNT> INLINE void load_words(u32* to, const void* from) {
    if constexpr (COUNT == 1) asm volatile("ld.global.u32 %0, [%1];" : "=r"(to[0]) : "l"(from) : "memory");
    if constexpr (COUNT == 2) asm volatile("ld.global.v2.u32 {%0, %1}, [%2];" : "=r"(to[0]), "=r"(to[1]) : "l"(from) : "memory");
    if constexpr (COUNT == 4)
        asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "l"(from) : "memory");
}
template <int COUNT> INLINE void store_words(void* to, const u32* from) {
    if constexpr (COUNT == 1) asm volatile("st.global.u32 [%0], %1;" : : "l"(to), "r"(from[0]) : "memory");
    if constexpr (COUNT == 2) asm volatile("st.global.v2.u32 [%0], {%1, %2};" : : "l"(to), "r"(from[0]), "r"(from[1]) : "memory");
    if constexpr (COUNT == 4)
        asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" : : "l"(to), "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3]) : "memory");
}
#else  // nvcc's pass for the host only parses these; an emulator defines them
template <int COUNT> INLINE void load_words(u32* to, const void* from);
template <int COUNT> INLINE void store_words(void* to, const u32* from);
#endif

template <int WIDTH, class T> INLINE bool is_vector(Array<T> array, i64 index, const Place& at) {
    return at.count == WIDTH && at.step == 1 && Array<T>{array.data + index, array.layout}.template is_fast<WIDTH>();
}

template <bool FAST, class T, int WIDTH> INLINE void read(Loaded<T, WIDTH>& loaded, Array<T> array, i64 index, const Place& at) {
    constexpr int VECTOR = Loaded<T, WIDTH>::VECTOR, VECTORS = Loaded<T, WIDTH>::WORDS / VECTOR;
    const T* const first = array.data + index;
    if (FAST || is_vector<WIDTH>(array, index, at)) {
        FOR_LANES(k, VECTORS, 0) load_words<VECTOR>(loaded.words + 4 * k, (const u32*)first + 4 * k);
        return;
    }
    Lanes<T, WIDTH> lanes = {};
    if (is_strided(array.layout)) for_offsets<WIDTH>(array.layout, index, at, [&](int lane, i64 offset) { lanes.elements[lane] = array.data[offset]; });
    else FOR_SOME(lane, WIDTH, at.count) lanes.elements[lane] = first[lane * at.step];
    loaded.pack(lanes);
}

template <bool FAST, class T, int WIDTH> INLINE void write(Lanes<T, WIDTH>& lanes, Array<T> array, i64 index, const Place& at) {
    constexpr int VECTOR = Loaded<T, WIDTH>::VECTOR, VECTORS = Loaded<T, WIDTH>::WORDS / VECTOR;
    T* const first = array.data + index;
    if (FAST || is_vector<WIDTH>(array, index, at)) {
        Loaded<T, WIDTH> packed;
        packed.pack(lanes);
        FOR_LANES(k, VECTORS, 0) store_words<VECTOR>((u32*)first + 4 * k, packed.words + 4 * k);
    } else if (is_strided(array.layout)) {
        for_offsets<WIDTH>(array.layout, index, at, [&](int lane, i64 offset) { array.data[offset] = lanes.elements[lane]; });
    } else {
        FOR_SOME(lane, WIDTH, at.count) first[lane * at.step] = lanes.elements[lane];
    }
}

template <class T, int WIDTH, class Lane> INLINE void fill(Loaded<T, WIDTH>& loaded, int, Lane value_at) {
    Lanes<T, WIDTH> lanes;
    FOR_LANES(lane, WIDTH, 0) lanes.elements[lane] = value_at(lane);
    loaded.pack(lanes);
}

template <class real, int WIDTH, class Function> INLINE void map_lanes(real (&x)[WIDTH], real (&y)[WIDTH], int, Function function) {
    FOR_LANES(lane, WIDTH, 0) x[lane] = function(x[lane], y[lane]);
}

// The mask of the `size` neighbouring threads that this one is among; `size` is a power of two up to a warp.
INLINE u32 team_mask(int size) { return 0xFFFFFFFFu >> (WARP - size) << (threadIdx.x % WARP & -size); }

// optgen replaces this file only while it is unedited: f019bdea496775e9
