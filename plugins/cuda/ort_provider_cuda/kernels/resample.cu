// Resize along the middle axis of a dense [outer, old, inner] tensor. The host works out the taps.
#include "common.cuh"

enum { THREADS = 256 };

struct Params {
    const T *x;
    Real *y;
    const int *places;
    const Real *weights;
    int count, old, taps;
    Divisor inner, size;
};

extern "C" __global__ void __launch_bounds__(THREADS) resample(Params p) {
    int element = element_index(p.count), outer = element;
    if (element < 0)
        return;
    int inner = p.inner.split(outer), first = p.size.split(outer) * p.taps;
    Real total = 0;
    for (int tap = first; tap < first + p.taps; tap++)
        total +=
            p.weights[tap] * Real(p.x[(outer * p.old + p.places[tap]) * p.inner.value + inner]);
    p.y[element] = total;
}
