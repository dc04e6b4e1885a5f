// What the stand-in driver and the modules that it loads know of each other.
#pragma once

struct dim3 {
    unsigned x, y, z;
};

// A kernel compiled for the CPU. Every kernel takes one struct, by value.
struct StandInKernel {
    const char *name;
    void (*run)(const void *params);
    unsigned long params_size;
    int most_threads, sm;
    char *shared_begin, *shared_end;
};

extern "C" {
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

void stand_in_barrier();
// Waits for the whole warp. Returns what its 32 lanes offered, STAND_IN_SLOT bytes apart.
const char *stand_in_exchange(const void *mine, unsigned long size);
// Runs a grid, and returns null or what went wrong.
const char *stand_in_run_grid(const StandInKernel *kernel, dim3 grid, dim3 block,
                              const void *params);
}

enum { STAND_IN_SLOT = 32, STAND_IN_POISON = 0xFF /* NaN in every floating-point type */ };
