// The fixed part of the generated element-wise kernels. Each thread has WIDTH neighbouring
// elements.
#pragma once
#include "functions.cuh"

enum { THREADS = 256 };

// Where this thread's first element lies in each of the tensors, given their strides, axis by axis.
template <int RANK, int TENSORS>
__device__ void locate(int index, const Divisor *sizes, const int *strides, int (&at)[TENSORS]) {
#pragma unroll
    for (int axis = 0; axis < RANK; axis++) {
        int coordinate = axis + 1 < RANK ? sizes[axis].split(index) : index;
#pragma unroll
        for (int tensor = 0; tensor < TENSORS; tensor++)
            at[tensor] = (axis ? at[tensor] : 0) + coordinate * strides[axis * TENSORS + tensor];
    }
}
