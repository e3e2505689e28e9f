// ---- Noise

template <int WIDTH> struct Counting {
    alignas(64) u32 zeros[WIDTH] = {}, numbers[WIDTH] = {};

    constexpr Counting() { for (int lane = 0; lane < WIDTH; ++lane) numbers[lane] = lane; }
};

// The two halves of each lane's position. Mostly they just count up from the first, and then nothing is written.
template <int WIDTH> struct PositionLanes {
    struct Half {
        u32 first;
        const u32* offsets;

        INLINE u32 operator[](int lane) const { return first + offsets[lane]; }
    };
    static constexpr Counting<WIDTH> COUNTING{};
    u32 listed[2][WIDTH];

    struct Halves {
        Half low, high;

        INLINE Half operator[](int half) const { return half ? high : low; }
    };

    INLINE Halves find(const Positions& positions, const Place& at) {
        const u64 first = positions.first + at.index;
        if (!is_strided(positions.layout) && u32(first) <= u32(-WIDTH))
            return {{u32(first), COUNTING.numbers}, {u32(first >> 32) + (at.occurrence << 16), COUNTING.zeros}};
        positions.fill<false>(listed, at);
        return {{0, listed[0]}, {0, listed[1]}};
    }
};

// Takes coefficients from the constant term up. Pairing them halves the chain of operations that wait for one another.
template <class... Rest> INLINE float polynomial(float x, float first, float second, Rest... rest) {
    if constexpr (sizeof...(rest) == 0) return first + second * x;
    else return first + second * x + x * x * polynomial(x, rest...);
}

// The next two functions turn uniform noise into normal noise. Their arguments lie in a narrow range, so they need less
// than the C library's. Each is within two units in the last place, and has the same bits on every machine.

// The logarithm of a number between 2^-24 and 1.
INLINE float log_of_draw(float x) {
    const u32 exponent = (pattern(x) - pattern(0.70710677f)) & 0xFF800000u;
    const float f = from_pattern<float>(pattern(x) - exponent) - 1;
    const float rest = polynomial(f, -0.4999999f, 0.3333395f, -0.25001755f, 0.19962072f, -0.16570508f, 0.14917976f, -0.14307526f, 0.08734841f);
    return f + f * f * rest + float(int(exponent) >> 23) * 0.6931472f;
}

// The cosine of an angle in [0, 2 pi], as the sine of its distance from the nearer zero. A zero takes two floats.
INLINE float cos_of_draw(float x) {
    const float r = choose(x < 3.1415927f, (1.5707964f - x) - 4.371139e-8f, (x - 4.712389f) + 1.1924881e-8f), z = r * r;
    return r + r * z * polynomial(z, -0.1666666f, 0.0083330665f, -0.00019809602f, 2.6057805e-6f);
}

// optgen replaces this file only while it is unedited: a6a7dc239bb7c4bc
