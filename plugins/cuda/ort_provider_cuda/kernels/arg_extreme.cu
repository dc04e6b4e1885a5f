// ArgMax or ArgMin of dense rows, a warp to each. A NaN beats any number, as in NumPy.
#include "common.cuh"

enum { THREADS = 128 };

struct Params {
    const T *x;
    int64 *y;
    int rows, columns, largest, last;
};

struct Candidate {
    Number value;
    int index; // negative if there is none

    __device__ bool beats(Candidate other, const Params &p) const {
        if (index < 0 || other.index < 0)
            return other.index < 0;
        bool is_nan = value != value, other_is_nan = other.value != other.value;
        if (is_nan != other_is_nan)
            return is_nan;
        if (is_nan || value == other.value)
            return (index > other.index) == bool(p.last);
        return (value > other.value) == bool(p.largest);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS) arg_extreme(Params p) {
    unsigned row = blockIdx.x * (THREADS / WARP) + threadIdx.x / WARP;
    if (row >= p.rows)
        return;
    Candidate best = {0, -1};
    for (unsigned column = threadIdx.x % WARP; column < p.columns; column += WARP) {
        Candidate next = {Number(p.x[row * p.columns + column]), int(column)};
        best = next.beats(best, p) ? next : best;
    }
    for (int distance = WARP / 2; distance > 0; distance /= 2) {
        Candidate next = {__shfl_xor_sync(ALL_LANES, best.value, distance),
                          __shfl_xor_sync(ALL_LANES, best.index, distance)};
        best = next.beats(best, p) ? next : best;
    }
    if (threadIdx.x % WARP == 0)
        p.y[row] = best.index;
}
