// ---- The tables that the host fills and the kernels read

typedef long long i64;
typedef unsigned long long u64;
typedef unsigned int u32;
enum class bfloat16 : unsigned short {};
enum class float16 : unsigned short {};

[[maybe_unused]] constexpr int BLOCK = 32;
[[maybe_unused]] constexpr int PADDING_ID = -2147483647;
[[maybe_unused]] constexpr int THREADS = 256;
[[maybe_unused]] constexpr int WARP = 32;
[[maybe_unused]] constexpr int CPU_FOLD_ITEMS = 2048;
[[maybe_unused]] constexpr int LOCAL_VALUES = 768;
[[maybe_unused]] constexpr int LONGEST_WHOLE_ROW = 65536;
[[maybe_unused]] constexpr int FAN = 16;
[[maybe_unused]] constexpr int DIRECTORY_ROWS = 32;
[[maybe_unused]] constexpr int SORT_TILE = 2048;
[[maybe_unused]] constexpr int MERGE_COLUMNS = 128;

struct Tensor {
    i64 variant;
    i64 group;  // its row of hypers
    i64 batch;  // 1 without tiles
    i64 rows;  // 1 without tiles
    i64 columns;  // the number of elements without tiles
    i64 first_chunk[4];  // the chunks of all tensors before it, by Level
    void* operands[OPERANDS];  // the param and the state
    const i64* layouts[LAYOUTS];  // null where elements are consecutive
    double values[VALUES];  // scratch: what a tensor pass exports
    double facts[FACTS];  // numbers from its shape
    void* buffers[BUFFERS];  // scratch: partial results, and exports
    i64 parts[BUFFERS];  // of each buffer of partial results
    i64 first_position;  // of its first element in the whole tensor, if it is a shard
    i64 tile_rows;
    i64 tile_columns;
    i64 row_tiles;
    i64 column_tiles;
    i64 tiles_per_chunk;
    i64 teams[4];  // CUDA: the threads that fold one value, by Level
#if OPTGEN_SPARSE
    i64 id_bytes;  // 0 for a dense gradient
    i64 table_rows;
    u32* keys[2];  // the ids, sorted in [0]
    u32* order[2];  // where each one's gradient is
    u32* sources;  // if the ids have weights: the bag of each
    u32* counts;  // CUDA: scratch for the sort. CPU: the number of runs, and where each starts
    u32* directory;  // if every row is updated: the first slot at or after each 32nd row
    void* sums;  // if repeated ids are summed: a row for each slot
#endif
};

struct Step {
    Tensor* tensors;
    i64 tensor_count;
    i64 group_count;
    double* hypers;  // [group_count + 1][HYPERS]; the last row is for model-level values
    const u64* hyper_sources;  // the same shape: 0, or a device scalar's address and type
    void* const* arrays;  // [tensor_count][ARRAYS], the gradient first; null skips the tensor
    int* owners;  // CUDA: the tensor of each element chunk, as optgen_index leaves it
    double* model_values;  // scratch: what model passes export
    volatile i64* status;  // sparse: 1 + a tensor with a bad id
    bool* updated;  // written if the step can be skipped
    double* reports[REPORTS];  // one number, or at the tensor level one for each of `tensors`
    double* model_states[MODEL_STATES];
};

struct Launch {
    i64 kernel;  // read on the CPU only
    i64 first;  // the first chunk; or the first tensor, where each tensor has the same number of blocks
    i64 count;  // of chunks or blocks
    i64 arguments[3];  // of the kernels that sort and sum sparse gradients
};

// The first four index Tensor::first_chunk. In Tensor::teams, the tensor level has the element's place.
enum Level { ELEMENT, ROW, COLUMN, MATRIX, TENSOR, MODEL };
enum Access { DENSE, SCATTERED, LAZY, REPEATED };
enum Combine { ADD, MAX, MIN };

struct Reduction {
    Level level;
    Combine combine;
    bool squares;
    int buffer;
    int local;  // which of a chunk's own buffers takes the place of that one; -1 for none
};

// optgen replaces this file only while it is unedited: 5fa78c81e90c7178
