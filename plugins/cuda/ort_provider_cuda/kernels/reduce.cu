// Reduces TERM(x) over some axes, with COMBINE, in the type Total.
//
// LANES neighbouring threads take neighbouring outputs, and the rest of the block shares their
// terms. blockIdx.y picks one of several parts of the terms; each part has its own row of the
// result.
#include "common.cuh"

enum { THREADS = 256, SHARERS = THREADS / LANES };

struct Params {
    const T *x;
    Total *y;
    Total initial;
    int outputs, terms;
    Walk kept, reduced;
};

extern "C" __global__ void __launch_bounds__(THREADS) reduce(Params p) {
    __shared__ Total totals[THREADS];
    // Whichever of outputs and terms lie together in memory go to neighbouring threads.
    int lane = TERMS_TOGETHER ? threadIdx.x / SHARERS : threadIdx.x % LANES;
    int sharer = TERMS_TOGETHER ? threadIdx.x % SHARERS : threadIdx.x / LANES;
    unsigned output = blockIdx.x * LANES + lane;
    Total total = p.initial;
    if (output < p.outputs) {
        const T *first = p.x + p.kept.offset(output);
        for (unsigned i = blockIdx.y * SHARERS + sharer; i < p.terms; i += gridDim.y * SHARERS) {
            Total x = first[p.reduced.offset(i)];
            total = COMBINE::of(total, Total(TERM));
        }
    }
    totals[threadIdx.x] = total;
    for (int half = SHARERS / 2; half > 0; half /= 2) {
        __syncthreads();
        if (sharer < half) {
            Total other = totals[threadIdx.x + half * (TERMS_TOGETHER ? 1 : LANES)];
            totals[threadIdx.x] = total = COMBINE::of(total, other);
        }
    }
    if (sharer == 0 && output < p.outputs)
        p.y[blockIdx.y * p.outputs + output] = total;
}
