// ---- Numbers

INLINE u32 pattern(float x) { return bit_cast<u32>(x); }
template <class real> INLINE real from_pattern(u32 bits) { return bit_cast<float>(bits); }
template <class real> INLINE real infinity() { return from_pattern<real>(0x7F800000u); }
template <class real> INLINE real not_a_number() { return from_pattern<real>(0x7FC00000u); }

#define UNARY(name) INLINE float name(float x) { return ::name##f(x); } INLINE double name(double x) { return ::name(x); }
#define BINARY(name) INLINE float name(float x, float y) { return ::name##f(x, y); } INLINE double name(double x, double y) { return ::name(x, y); }
UNARY(fabs) UNARY(sqrt) UNARY(exp) UNARY(expm1) UNARY(log) UNARY(log1p) UNARY(tanh) UNARY(sin) UNARY(cos) UNARY(floor) UNARY(ceil)
BINARY(atan2) BINARY(pow) BINARY(fmod)
#undef UNARY
#undef BINARY

template <class T> INLINE T choose(bool condition, T then, T otherwise) { return condition ? then : otherwise; }
#if !OPTGEN_CUDA
// The CPU chooses by masks. Given branches, GCC threads one condition through the next, and then cannot vectorise.
template <class Bits, class T> INLINE T blend(bool condition, T then, T otherwise) {
    const Bits mask = -Bits(condition);
    return bit_cast<T>((bit_cast<Bits>(then) & mask) | (bit_cast<Bits>(otherwise) & ~mask));
}
INLINE float choose(bool condition, float then, float otherwise) { return blend<u32>(condition, then, otherwise); }
INLINE double choose(bool condition, double then, double otherwise) { return blend<u64>(condition, then, otherwise); }
#endif
template <class T> INLINE T minimum(T a, T b) { return choose((a < b) | (a != a), a, b); }  // a NaN on either side wins
template <class T> INLINE T maximum(T a, T b) { return choose((a > b) | (a != a), a, b); }
template <class real> INLINE real as_number(bool condition) { return choose(condition, real(1), real(0)); }
template <class real> INLINE real sign(real x) { return choose(x > 0, real(1), choose(x < 0, real(-1), x + real(0))); }
template <class real> INLINE real square(real x) { return x * x; }
template <class real> INLINE bool is_finite(real x) { return fabs(x) < infinity<real>(); }

// Tests a flag that is kept as 0 or 1. It reads the bits, since ptxas would repeat a float64 comparison in the loop.
INLINE bool is_set(double flag) { return bit_cast<u64>(flag) >> 32; }

// The result has the divisor's sign, as in Python.
template <class real> INLINE real modulo(real x, real y) {
    const real rest = fmod(x, y);
    return rest == 0 ? (y < 0 ? real(-0.0) : real(0)) : (rest < 0) != (y < 0) ? rest + y : rest;
}

template <class real = double> INLINE real identity(Combine how) { return how == ADD ? 0 : how == MAX ? -infinity<real>() : infinity<real>(); }
template <class real> INLINE real combine(Combine how, real a, real b) { return how == ADD ? a + b : how == MAX ? maximum(a, b) : minimum(a, b); }
INLINE double accumulate(Reduction reduction, double total, double term) {
    return combine(reduction.combine, total, reduction.squares ? term * term : term);
}

// A value reaches `encode` already rounded to a 16-bit format, so these conversions are exact.
template <class T> INLINE T widen(T x) { return x; }
template <class T, class V> INLINE void narrow(T& stored, V x) { stored = T(x); }
INLINE float widen(bfloat16 x) { return from_pattern<float>(u32(x) << 16); }
template <class V> INLINE void narrow(bfloat16& stored, V x) { stored = bfloat16(pattern(float(x)) >> 16); }

INLINE float widen(float16 x) {
#ifdef __CUDA_ARCH__
    float result;
    asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"((unsigned short)x));
    return result;
#else
    const u32 rest = (u32(x) & 0x7FFFu) << 13;
    const u32 subnormal = pattern(from_pattern<float>(rest + (113u << 23)) - 0x1p-14f);
    const u32 normal = rest + choose(rest >= 31u << 23, 224u << 23, 112u << 23);
    return from_pattern<float>(choose(rest < 1u << 23, subnormal, normal) | (u32(x) & 0x8000u) << 16);
#endif
}

template <class V> INLINE void narrow(float16& stored, V x) {
#ifdef __CUDA_ARCH__
    unsigned short result;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result) : "f"(float(x)));
    stored = float16(result);
#else
    const u32 magnitude = pattern(x) & 0x7FFFFFFFu;
    const u32 subnormal = pattern(from_pattern<float>(magnitude) + 0.5f) - pattern(0.5f);
    const u32 normal = minimum((magnitude >> 13) - (112u << 10), choose(magnitude > 0x7F800000u, 0x7E00u, 0x7C00u));
    stored = float16(choose(magnitude < 113u << 23, subnormal, normal) | (pattern(x) >> 16 & 0x8000u));
#endif
}

template <class V, class T> INLINE V decode(T stored) { return V(widen(stored)); }
template <class T, class V> INLINE T encode(V x) {
    T stored;
    narrow(stored, x);
    return stored;
}

// Whether the CPU has an instruction that converts lanes of this type to and from floats.
template <class T> constexpr bool IS_CONVERTED = false;
#if !OPTGEN_CUDA && defined(__F16C__)
template <> inline constexpr bool IS_CONVERTED<float16> = true;
#endif

// Converts a value to what a lane holds until it is stored. A byte stays in a word, and a NaN loses its payload.
template <class T, class V> INLINE auto held(V x) {
    if constexpr (sizeof(T) == 1) return u32(x);
    else if constexpr (IS_CONVERTED<T>) return choose(x == x, float(x), from_pattern<float>((pattern(x) & 0x80000000u) | 0x7FC00000u));
    else return encode<T>(x);
}

// Reads a hyper from device memory. A source is an address with the scalar's type in its top byte.
OUTLINE double device_scalar(u64 source) {
    const void* address = (const void*)(source << 8 >> 8);
    switch (source >> 56) {
        case 0: return *(const double*)address;
        case 1: return *(const float*)address;
        case 2: return widen(*(const bfloat16*)address);
        case 3: return widen(*(const float16*)address);
        case 4: return *(const unsigned char*)address;
        case 5: return *(const int*)address;
        default: return double(*(const i64*)address);
    }
}

INLINE double hyper(const Step& step, i64 row, int column) {
    const u64 source = step.hyper_sources ? step.hyper_sources[row * HYPERS + column] : 0;
    return source ? device_scalar(source) : step.hypers[row * HYPERS + column];
}

// optgen replaces this file only while it is unedited: 9ac05d602a94ce6c
