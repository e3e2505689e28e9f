// All that a rule's CPU kernels need. The file that includes this has said which parts, and how long its tables are.

// A fused multiply-add would round a value differently from one loop to the next, and fast math breaks the tests for NaN.
#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__
#error "optgen's kernels need IEEE arithmetic: build this file without -ffast-math"
#elif defined(__clang__)
#pragma clang fp contract(off)
#elif defined(OPTGEN_NAMESPACE)  // optgen's own builds give these flags
#pragma GCC optimize("fp-contract=off", "no-math-errno", "no-trapping-math")
#endif

#include <limits.h>  // for __GLIBC__

// The math functions are declared here, and not by <cmath>, to say that glibc has vector forms of them.
#if defined(__x86_64__) && !defined(__clang__) && __GLIBC__ * 100 + __GLIBC_MINOR__ >= 235
#define VECTOR_MATH __attribute__((const, simd("notinbranch")))
#else
#define VECTOR_MATH
#endif
#include "math.h"

#define OPTGEN_CUDA 0
#ifdef __clang__  // Unoptimized, GCC needs the C++ library unless it is told that nothing throws, and Clang if it is told.
#define INLINE inline __attribute__((always_inline))
#else
#define INLINE inline __attribute__((always_inline, nothrow))
#endif
#define OUTLINE inline __attribute__((noinline))
#define FLATTENED __attribute__((flatten, noinline))
#ifndef OPTGEN_NAMESPACE  // optgen's runtime finds the entry points by their names
#define OPTGEN_NAMESPACE optgen
#define LINKAGE extern "C"
#else
#define LINKAGE inline
#endif
#define FOR_SOME(i, most, count) for (int i = 0, i##_end = (count); i < i##_end; ++i)
#if defined(_OPENMP) || defined(__clang__)
#define SIDE_BY_SIDE _Pragma("omp simd")
#else
#define SIDE_BY_SIDE _Pragma("GCC ivdep")
#endif
#define FOR_LANES(i, most, count) if (const int i##_end = (count); true) SIDE_BY_SIDE for (int i = 0; i < i##_end; ++i)
// Unrolling more of them would take the compiler many seconds.
#define FOR_REDUCTIONS(k, wanted) _Pragma("GCC unroll 16") for (int k = 0; k < Pass::REDUCTIONS; ++k) if (Pass::reduction(k).level == wanted)
#define REPEAT(rounds) _Pragma("GCC unroll 1000") for (int round = 0; round < rounds; ++round)
#define CHUNK_LOCAL static thread_local
#define IN_BATCHES

namespace OPTGEN_NAMESPACE {

template <class To, class From> INLINE To bit_cast(From x) { return __builtin_bit_cast(To, x); }

#include "tables.h"
#include "numbers.h"
#include "places.h"
#include "cpu_lanes.h"
#include "cpu_noise.h"
#if OPTGEN_BLOCKS
#include "cpu_blocks.h"
#endif
#if OPTGEN_SPARSE
#include "rows.h"
#include "cpu_sort.h"
#include "cpu_merge.h"
#endif
#include "access.h"
#include "tiles.h"
#include "cpu_patches.h"
#include "cpu_loops.h"
#include "cpu_folds.h"
#include "passes.h"
#if OPTGEN_SPARSE
#include "cpu_tiles.h"
#include "cpu_stream.h"
#endif

// ---- Entry points

// Runs one block of a launch. The rule's file defines it.
inline void run(const Step& step, const Launch& launch, i64 block);

#ifdef _OPENMP
extern "C" int omp_get_max_threads();
LINKAGE int optgen_threads() { return omp_get_max_threads(); }
#endif

// Runs the launches in order. With one thread it never enters OpenMP, which hangs in a forked child.
LINKAGE void optgen_run(const Step* step, const Launch* launches, i64 count, int threads) {
    if (threads == 1) {
        for (const Launch* launch = launches; launch < launches + count; ++launch)
            for (i64 block = 0; block < launch->count; ++block) run(*step, *launch, block);
        return;
    }
#pragma omp parallel num_threads(threads)
    for (const Launch* launch = launches; launch < launches + count; ++launch) {
#if OPTGEN_SPARSE  // The chunks with common ids take much longer than the rest, and tend to lie together.
        [[maybe_unused]] const i64 grain = 1 + launch->count / (256 * threads);
#else
        [[maybe_unused]] const i64 grain = 1 + launch->count / (16 * threads);
#endif
#pragma omp for schedule(dynamic, grain)
        for (i64 block = 0; block < launch->count; ++block) run(*step, *launch, block);
    }
}

}  // namespace OPTGEN_NAMESPACE

// optgen replaces this file only while it is unedited: 637388a5a37084aa
