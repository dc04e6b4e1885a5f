// For kernels that give each dense row to a team of TEAM threads: a warp, or the whole block.
#pragma once
#include "common.cuh"

enum { THREADS = 256 };

__device__ inline unsigned team_row() {
    return blockIdx.x * (THREADS / TEAM) + threadIdx.x / TEAM;
}

#define FOR_MY_COLUMNS(column, count)                                                              \
    for (unsigned column = threadIdx.x % TEAM; column < (count); column += TEAM)
