// ---- Running totals
//
// Most GPUs are 64 times slower in float64. So a float32 rule adds its terms in float32, in short runs, and takes
// float64 only for each run's total, and for terms that float32 would overflow or underflow on. Which way a term goes
// depends on the values and the shape alone.

template <class real> INLINE real combine_team(Combine how, real value, int size) {
    if (size == WARP) {
        FOR_LANES(k, 5, 0) value = combine(how, value, __shfl_xor_sync(0xFFFFFFFFu, value, WARP / 2 >> k));
        return value;
    }
    for (int distance = size / 2; distance; distance /= 2) value = combine(how, value, __shfl_xor_sync(team_mask(size), value, distance));
    return value;
}

// Threads whose numbers are equal modulo `items` hold parts of one value; the first `items` threads get the results.
// Within a warp, the parts are already combined.
INLINE double combine_warps(Combine how, double value, int items) {
    __shared__ double parts[THREADS];
    parts[threadIdx.x] = value;
    __syncthreads();
    const int stride = maximum(items, WARP);
    if (threadIdx.x < items)
        for (int other = threadIdx.x + stride; other < THREADS; other += stride) value = combine(how, value, parts[other]);
    __syncthreads();
    return value;
}

INLINE double combine_block(Combine how, double value, int items) {
    for (int distance = WARP / 2; distance >= items; distance /= 2) value = combine(how, value, __shfl_xor_sync(0xFFFFFFFFu, value, distance));
    return combine_warps(how, value, items);
}

// A thread's totals. Each is the sum of a narrow part, in the rule's dtype, and a wide part in float64. A reduction
// per column has a total for each lane, whose wide part is in memory: `columns(k, lane)`.
template <class Pass> struct Totals {
    using real = typename Pass::real;
    using Terms = real[Pass::WIDTH];

    real narrow[SLOTS<Pass>][Pass::WIDTH];
    double wide[SLOTS<Pass>];
    bool has_wide[SLOTS<Pass>];

    static INLINE Combine how(int k) { return Pass::reduction(k).combine; }
    static INLINE bool may_need_wide(int k) { return sizeof(real) == 4 && how(k) == ADD; }

    template <Level LEVEL> INLINE void reset() {
        FOR_REDUCTIONS(k, LEVEL) {
            FOR_LANES(lane, Pass::WIDTH, 0) narrow[k][lane] = identity<real>(how(k));
            wide[k] = 0, has_wide[k] = false;
        }
    }

    static INLINE real with_term(int k, real total, real term) {
        if (!Pass::reduction(k).squares) return combine(how(k), total, term);
        return sizeof(real) == 4 ? real(fmaf(term, term, total)) : total + term * term;
    }

    // Adds a thread's terms to reduction k. Lanes past the count hold the identity.
    template <class Columns> INLINE void add(int k, const Terms& terms, int count, Columns columns) {
        const Reduction reduction = Pass::reduction(k);
        if (reduction.level != COLUMN) {
            real sum = identity<real>(how(k));
            FOR_LANES(lane, Pass::WIDTH, 0) sum = with_term(k, sum, terms[lane]);
            if (!may_need_wide(k) || is_moderate(k, sum) || (reduction.squares && are_zero(terms))) {
                narrow[k][0] = combine(how(k), narrow[k][0], sum);
            } else {
                FOR_LANES(lane, Pass::WIDTH, 0) wide[k] = accumulate(reduction, wide[k], terms[lane]);
                has_wide[k] = true;
            }
        } else if (!may_need_wide(k) || are_moderate(k, terms)) {
            FOR_LANES(lane, Pass::WIDTH, 0) narrow[k][lane] = with_term(k, narrow[k][lane], terms[lane]);
        } else {
            end_columns(k, count, columns);
            FOR_SOME(lane, Pass::WIDTH, count) columns(k, lane) = accumulate(reduction, columns(k, lane), terms[lane]);
        }
    }

    // Whether a sum is safe in float32: a thousand of them cannot overflow, and squares that underflowed are
    // negligible.
    static INLINE bool is_moderate(int k, real sum) { return fabs(sum) < 0x1p116f && (!Pass::reduction(k).squares || sum > 0x1p-100f); }

    static INLINE bool are_zero(const Terms& terms) {
        u32 any = 0;
        FOR_LANES(lane, Pass::WIDTH, 0) any |= pattern(terms[lane]);
        return any << 1 == 0;
    }

    // Whether each term is safe in float32, by its bits without the sign. Subtracting 1 makes a zero pass the lower
    // limit.
    static INLINE bool are_moderate(int k, const Terms& terms) {
        u32 least = ~0u, most = 0;
        FOR_LANES(lane, Pass::WIDTH, 0) least = minimum(least, (pattern(terms[lane]) << 1) - 1), most = maximum(most, pattern(terms[lane]) << 1);
        if (!Pass::reduction(k).squares) return most < pattern(0x1p116f) << 1;
        return most < pattern(0x1p58f) << 1 && least >= pattern(0x1p-63f) << 1;
    }

    // These two move the narrow part into the wide one.
    template <class Columns> INLINE void end_columns(int k, int count, Columns columns) {
        if (has_wide[k]) FOR_SOME(lane, Pass::WIDTH, count) columns(k, lane) = combine<double>(how(k), columns(k, lane), narrow[k][lane]);
        if (!has_wide[k]) FOR_SOME(lane, Pass::WIDTH, count) columns(k, lane) = narrow[k][lane];
        FOR_LANES(lane, Pass::WIDTH, 0) narrow[k][lane] = identity<real>(how(k));
        has_wide[k] = true;
    }

    INLINE void end_run() {
        FOR_REDUCTIONS(k, TENSOR) if (may_need_wide(k)) wide[k] += narrow[k][0], narrow[k][0] = 0, has_wide[k] = true;
    }

    // Combines the totals of a team of threads, each of which gets the result.
    INLINE double result(int k, int team) const {
        if (may_need_wide(k) && (team == WARP ? __any_sync(0xFFFFFFFFu, has_wide[k]) : __any_sync(team_mask(team), has_wide[k])))
            return combine_team(ADD, wide[k] + narrow[k][0], team);
        return combine_team(how(k), narrow[k][0], team);
    }
};

// optgen replaces this file only while it is unedited: 4fd61b39daeb7e53
