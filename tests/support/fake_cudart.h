// As much of the CUDA runtime as a package's C API and examples/standalone use. It serves C too, but a launch needs
// the emulator, whose source then comes before this file.

#include <stdlib.h>
#include <string.h>

typedef enum { cudaSuccess, cudaErrorMemoryAllocation, cudaErrorLaunchFailure } cudaError_t;
typedef enum { cudaMemcpyDeviceToHost } cudaMemcpyKind;
typedef struct CUstream_st* cudaStream_t;
enum { cudaMemAttachGlobal = 1, cudaHostAllocMapped };

static inline const char* cudaGetErrorString(cudaError_t error) { return error == cudaErrorLaunchFailure ? "the emulator found a fault" : "no memory"; }
static inline cudaError_t cudaGetLastError(void) { return cudaSuccess; }
static inline cudaError_t cudaGetDevice(int* number) { return *number = 0, cudaSuccess; }
static inline cudaError_t cudaDeviceSynchronize(void) { return cudaSuccess; }
static inline cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return cudaSuccess; }

// New memory is full of NaNs, as a GPU's allocator may leave it.
static inline cudaError_t cudaMalloc(void** address, size_t size) {
    *address = malloc(size);
    return *address ? (memset(*address, 0xFF, size), cudaSuccess) : cudaErrorMemoryAllocation;
}
static inline cudaError_t cudaMallocManaged(void** address, size_t size, unsigned flags) { return cudaMalloc(address, size); }
static inline cudaError_t cudaHostAlloc(void** address, size_t size, unsigned flags) { return cudaMalloc(address, size); }
static inline cudaError_t cudaFree(void* address) { return free(address), cudaSuccess; }
static inline cudaError_t cudaFreeHost(void* address) { return cudaFree(address); }
static inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind, cudaStream_t stream) { return memcpy(to, from, size), cudaSuccess; }

#ifdef OPTGEN_EMULATED
extern "C" int emulate(void* kernel, unsigned blocks, void** arguments);

template <class Kernel> cudaError_t cudaLaunchKernel(Kernel* kernel, unsigned blocks, unsigned threads, void** arguments, size_t, cudaStream_t) {
    return !blocks || threads != emulator::THREADS || emulate((void*)kernel, blocks, arguments) ? cudaErrorLaunchFailure : cudaSuccess;
}
#endif
