// The terms in which a package's host.hpp describes its rule to the host code.

#include <math.h>
#include <regex.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <initializer_list>

#ifndef OPTGEN_SPARSE
#define OPTGEN_SPARSE 0
#endif

namespace OPTGEN_NAMESPACE::host {

#include "sizes.h"

template <class T> using List = std::initializer_list<T>;
using Hypers = OPTGEN_NAME(hypers);  // It holds doubles and nothing else.

struct HyperField {
    const char* name;
    int column;      // of Step::hypers; -1 if no kernel reads it
    bool is_shared;  // whether it goes into a value for the whole model
    double preset, lower, upper;
    const char* range;  // Its brackets say whether the limits are allowed.
};

struct State {
    const char *name, *dtype;
    i64 item_bytes;
    Level level;
    i64 block;  // elements to each stored value
    u64 fill;   // eight bytes of its first value
};

// Scratch with values of one level, each in as many parts as a pass of the source level leaves.
struct Scratch {
    Level level, source;
    i64 item_bytes;
};

struct Fact {
    enum { NDIM, NUMEL, EXTENT, INDEX } kind;
    int axis = 0;
};

struct Variant {
    int branch;  // the rule's branch; -1 for a variant that runs only as another's prelude
    int prelude;
    Access access;
    bool has_blocks, is_collapsed;  // whether it is only for tensors that 8-bit blocks fit, or only for 1 x 1 matrices
    Walk walk;
    List<int> operands, inputs;  // indices of STATES, with -1 for the param; and of INPUT_NAMES
    List<Fact> facts;
    List<Scratch> buffers;
};

// What the rule's conditions can ask of a tensor.
struct Subject {
    i64 index, ndim, numel, shape[sizeof(OPTGEN_NAME(tensor)::shape) / 8];
    u64 matches;  // a bit for each of PATTERNS
    bool has_inputs, is_sparse;

    double operator[](Fact fact) const {
        if (fact.kind != Fact::EXTENT) return double(fact.kind == Fact::NDIM ? ndim : fact.kind == Fact::NUMEL ? numel : index);
        return -ndim <= fact.axis && fact.axis < ndim ? double(shape[(fact.axis + ndim) % ndim]) : 1;
    }
};

// The branch of the rule that a tensor takes, and the shape that the rule sees there; or why there is none.
struct Choice {
    const char* refusal;
    int branch = -1;
    bool is_tiled = false;  // whether the branch has values per row, column or matrix
    i64 ndim = 0, batch = 1, rows = 1, columns = 1;

    void add_axis(i64 length) { ++ndim, batch *= rows, rows = columns, columns = length; }
};

inline Choice take(int branch, bool is_tiled, const Subject& tensor) {
    Choice choice = {nullptr, branch, is_tiled};
    for (i64 axis = 0; axis < tensor.ndim; ++axis) choice.add_axis(tensor.shape[axis]);
    return choice;
}

inline Choice take_view(int branch, bool is_tiled, List<double> lengths) {
    Choice choice = {nullptr, branch, is_tiled};
    for (const double length : lengths) choice.add_axis(i64(length));
    return choice;
}

// The functions of numbers.h that a condition may call. On CUDA the host cannot call those.
using real = double;
using ::atan2, ::ceil, ::cos, ::exp, ::expm1, ::fabs, ::floor, ::fmod, ::log, ::log1p, ::pow, ::sin, ::sqrt, ::tanh;
template <class> real infinity() { return HUGE_VAL; }
template <class> real not_a_number() { return NAN; }
template <class> real as_number(bool x) { return x; }
inline real choose(bool condition, real then, real otherwise) { return condition ? then : otherwise; }
inline real minimum(real a, real b) { return a < b || a != a ? a : b; }
inline real maximum(real a, real b) { return -minimum(-a, -b); }
inline real sign(real x) { return x > 0 ? 1 : x < 0 ? -1 : x; }
inline real modulo(real x, real y) { return fmod(x, y) + (fmod(x, y) * y < 0 ? y : 0); }
inline bool is_finite(real x) { return fabs(x) < HUGE_VAL; }

#define BY_DEVICE(cpu, cuda) (OPTGEN_CUDA ? cuda : cpu)
#if OPTGEN_CUDA
using Kernel = void (*)(Step, Launch);
#define OPTGEN_PASS(number) optgen_pass_##number
#else
using Kernel = i64;
#define OPTGEN_PASS(number) number
#endif

struct Stage {
    Kernel kernel;
    Level level;
    i64 blocks;  // for each tensor; 0 where there is one for each chunk, or one for the model
    List<int> variants;
};

}  // namespace OPTGEN_NAMESPACE::host

// optgen replaces this file only while it is unedited: cdded40d6b817d7c
