// CumSum of dense rows, a warp to each.
#include "common.cuh"

enum { THREADS = 128 };

struct Params {
    const T *x;
    T *y;
    int rows, columns, exclusive, reverse;
};

extern "C" __global__ void __launch_bounds__(THREADS) running_sum(Params p) {
    unsigned row = blockIdx.x * (THREADS / WARP) + threadIdx.x / WARP, lane = threadIdx.x % WARP;
    if (row >= p.rows)
        return;
    auto place = [&](int step) {
        return row * p.columns + (p.reverse ? p.columns - 1 - step : step);
    };
    Total carried = 0;
    for (unsigned step = lane; step - lane < p.columns; step += WARP) {
        bool has_term = step < p.columns && step >= p.exclusive;
        Total total = has_term ? Total(p.x[place(step - p.exclusive)]) : 0;
        for (int distance = 1; distance < WARP; distance *= 2) {
            Total earlier = __shfl_sync(ALL_LANES, total, (lane - distance) % WARP);
            total += lane >= distance ? earlier : 0;
        }
        total += carried;
        if (step < p.columns)
            p.y[place(step)] = T(total);
        carried = __shfl_sync(ALL_LANES, total, WARP - 1);
    }
}
