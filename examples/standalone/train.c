/* Fits a small network to a sine with a compiled AdamW, and no Python at run time. From the repository's root:
 *
 *   cc -O2 -I generated examples/standalone/train.c generated/adamw/cpu.cpp -lm -o train
 *   nvcc -std=c++17 -DON_CUDA -I generated examples/standalone/train.c generated/adamw/kernel.cu -o train
 *
 * CMakeLists.txt, beside this file, builds both. The network stays on the host, and only the optimizer uses the GPU.
 */

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "adamw/adamw.h"

#ifdef ON_CUDA
#include <cuda_runtime_api.h>
#define OPT(name) adamw_cuda##name
#define STEP(opt, hypers) adamw_cuda_step(opt, hypers, NULL)
static void *allocate(size_t bytes) { void *p; return cudaMallocManaged(&p, bytes, cudaMemAttachGlobal) ? NULL : p; }
static void release(void *address) { cudaFree(address); }
static int finish(void) { return cudaDeviceSynchronize() ? adamw_cuda_failed : 0; }
#else
#define OPT(name) adamw_cpu##name
#define STEP adamw_cpu_step
#define allocate malloc
#define release free
#define finish() 0
#endif

enum { HIDDEN = 16, POINTS = 64, STEPS = 200 };

typedef struct {
    float in[HIDDEN], bias[HIDDEN], out[HIDDEN];
} Network;

/* Returns the mean squared error against sin(x) on [-3, 3], and leaves its gradient in `grad`. */
static float backward(const Network *net, Network *grad) {
    float loss = 0;
    memset(grad, 0, sizeof *grad);
    for (int point = 0; point < POINTS; ++point) {
        const float x = 6.0f * point / (POINTS - 1) - 3;
        float hidden[HIDDEN], error = -sinf(x);
        for (int i = 0; i < HIDDEN; ++i) {
            hidden[i] = tanhf(net->in[i] * x + net->bias[i]);
            error += net->out[i] * hidden[i];
        }
        loss += error * error / POINTS;
        for (int i = 0; i < HIDDEN; ++i) {
            const float slope = 2 * error / POINTS, inner = slope * net->out[i] * (1 - hidden[i] * hidden[i]);
            grad->out[i] += slope * hidden[i], grad->bias[i] += inner, grad->in[i] += inner * x;
        }
    }
    return loss;
}

static int train(Network *net, Network *grad) {
    const adamw_tensor tensors[] = {
        {.param = net->in, .grad = grad->in, .ndim = 2, .shape = {HIDDEN, 1}},
        {.param = net->bias, .grad = grad->bias, .ndim = 1, .shape = {HIDDEN}},
        {.param = net->out, .grad = grad->out, .ndim = 2, .shape = {1, HIDDEN}},
    };
    adamw_hypers hypers = adamw_defaults();
    OPT() *opt = OPT(_create)(tensors, 3);
    int error = opt ? 0 : adamw_last_error();
    for (int step = 0; step < STEPS && !error; ++step) {
        const float loss = backward(net, grad);
        if (step % 50 == 0 || step == STEPS - 1) printf("step %3d: loss %.6f\n", step, loss);
        hypers.lr = 0.05 * (STEPS - step) / STEPS;
        if (!(error = STEP(opt, &hypers))) error = finish();
    }
    OPT(_destroy)(opt);
    return error;
}

int main(void) {
    Network *nets = allocate(2 * sizeof *nets); /* the weights, then their gradients */
    if (!nets) return fputs("could not allocate the network\n", stderr), 1;
    for (int i = 0; i < HIDDEN; ++i) nets->in[i] = 1, nets->bias[i] = 6.0f * i / (HIDDEN - 1) - 3, nets->out[i] = 0;
    const int error = train(nets, nets + 1);
    if (error) fprintf(stderr, "%s\n", adamw_error(error));
    release(nets);
    return error != 0;
}
