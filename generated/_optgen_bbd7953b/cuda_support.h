// All that a rule's CUDA kernels need. The file that includes this has said which parts, and how long its tables are.

#define OPTGEN_CUDA 1
#define INLINE __device__ __forceinline__
#define OUTLINE inline __device__ __noinline__
#ifndef OPTGEN_NAMESPACE  // optgen's runtime finds each kernel by its name
#define OPTGEN_NAMESPACE optgen
#define LINKAGE extern "C"
#else
#define LINKAGE
#endif
// Declares a kernel of which this many blocks must fit a multiprocessor. Left alone, the compiler spends registers
// until too few loads are in flight to keep memory busy.
#define KERNEL(blocks) LINKAGE __global__ void __launch_bounds__(THREADS, blocks)
#define FOR_LANES(i, most, count) _Pragma("unroll") for (int i = 0; i < (most); ++i)
#define FOR_SOME(i, most, count) FOR_LANES(i, most, count) if (i < (count))
#define FOR_REDUCTIONS(k, wanted) FOR_LANES(k, Pass::REDUCTIONS, 0) if (Pass::reduction(k).level == wanted)
#define REPEAT(rounds) FOR_LANES(round, rounds, 0)
#define CHUNK_LOCAL __shared__
#define IN_BATCHES _Pragma("unroll 8")

namespace OPTGEN_NAMESPACE {

template <class To, class From> INLINE To bit_cast(const From x) {
    To result;
    memcpy(&result, &x, sizeof result);
    return result;
}

#include "tables.h"
#include "numbers.h"
#include "places.h"
#include "cuda_lanes.h"
#if OPTGEN_BLOCKS
#include "cuda_blocks.h"
#endif
#if OPTGEN_SPARSE
#include "rows.h"
#include "cuda_sort.h"
#include "cuda_merge.h"
#endif
#include "access.h"
#include "cuda_totals.h"
#include "cuda_loops.h"
#include "tiles.h"
#include "cuda_tiles.h"
#include "passes.h"

// ---- The kernels that fill the tables

// arguments[0] is the number of element chunks.
KERNEL(4) optgen_index(const Step step, const Launch launch) {
    const i64 chunk = i64(blockIdx.x) * THREADS + threadIdx.x;
    if (chunk < launch.arguments[0]) step.owners[chunk] = int(owner_of(step, ELEMENT, chunk));
}

// Tables can be written with these, a thread for each word. Their words travel as the kernel's arguments, so the host
// may reuse its buffer at once, and a CUDA graph keeps them.
template <int WORDS> struct Upload {
    i64 *target, count, words[WORDS];

    INLINE void write(i64 word) const { if (word < count) target[word] = words[word]; }
};

KERNEL(4) optgen_upload_496(const __grid_constant__ Upload<496> upload) { upload.write(blockIdx.x * THREADS + threadIdx.x); }
KERNEL(4) optgen_upload_4088(const __grid_constant__ Upload<4088> upload) { upload.write(blockIdx.x * THREADS + threadIdx.x); }

}  // namespace OPTGEN_NAMESPACE

// optgen replaces this file only while it is unedited: bd067e2c10b1863c
