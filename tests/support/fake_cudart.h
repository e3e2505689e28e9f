// As much of the CUDA runtime as examples/standalone uses, over the emulator, whose source comes before this file.

#include <stdlib.h>

enum cudaError_t { cudaSuccess, cudaErrorLaunchFailure };
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice };

inline const char* cudaGetErrorString(cudaError_t) { return "the emulator found a fault"; }
inline cudaError_t cudaMalloc(void** address, size_t size) { return *address = malloc(size), cudaSuccess; }
inline cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind) { return memcpy(to, from, size), cudaSuccess; }

inline cudaError_t cudaLaunchKernel(void (*kernel)(optgen::Step, optgen::Launch), unsigned blocks, unsigned threads, void** arguments) {
    return threads != emulator::THREADS || emulate((void*)kernel, blocks, arguments) ? cudaErrorLaunchFailure : cudaSuccess;
}
