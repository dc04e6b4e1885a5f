// What the product kernels share: y = ACTIVATION(a @ b + bias + residual), for a batch of matrices.
//
// With AXES above 0 this is a convolution: a row of `a` is a window of a channel-last image, read
// in place, and the batch is the groups. A long sum may be cut into parts; the kernel then stores
// each part's sums in `partial`, and finish_product.cu adds them.
#pragma once
#include "functions.cuh"
#include "window.cuh"

struct Params {
    const T *a, *b, *bias, *residual;
    T *y;
    Real *partial;
    int rows, columns, depth, count;
    int a_row, a_depth, b_depth, b_column, y_row, y_matrix, bias_matrix;
    int part_depth, transposed;
    Divisor column_tiles, row_tiles, channels;
    Walk a_matrices, b_matrices;
    Slide slides[MAX_AXES];
};

// Which tile of which matrix a block has, and which part of the sum.
struct Tile {
    int matrix, row, column, begin, end;

    __device__ Tile(const Params &p, int height, int width) : matrix(blockIdx.x) {
        column = p.column_tiles.split(matrix) * width;
        row = p.row_tiles.split(matrix) * height;
        begin = blockIdx.y * p.part_depth;
        end = begin + smaller(p.part_depth, p.depth - begin);
    }
};

// One row of `a`. `find` gives an element's address, or null where the element counts as zero.
struct Row {
    const T *start;
#if AXES
    Origin origin;
#endif

    Row() = default;

    __device__ Row(const Params &p, int matrix, int row) {
        start = row < p.rows ? p.a + p.a_matrices.offset(matrix) : nullptr;
#if AXES
        origin = Origin(p.slides, start ? row : 0, p.transposed);
#else
        start += start ? row * p.a_row : 0;
#endif
    }

    __device__ const T *find(const Params &p, int k) const {
#if AXES
        int channel = p.channels.split(k), pixel = origin.pixel(p.slides, k, p.transposed);
        return start && pixel >= 0 ? start + pixel * p.a_row + channel : nullptr;
#else
        return start ? start + k * p.a_depth : nullptr;
#endif
    }
};

// Null past the last column.
__device__ inline const T *find_column(const Params &p, int matrix, int column) {
    return column < p.columns ? p.b + p.b_matrices.offset(matrix) + column * p.b_column : nullptr;
}

__device__ inline int place_in_result(const Params &p, int matrix, int row, int column) {
    return matrix * p.y_matrix + row * p.y_row + column;
}

__device__ inline void finish(const Params &p, int matrix, int row, int column, Real sum) {
    int place = place_in_result(p, matrix, row, column);
    if (p.bias)
        sum += Real(p.bias[matrix * p.bias_matrix + column]);
    if (p.residual)
        sum += Real(p.residual[place]);
    p.y[place] = T(ACTIVATION(sum));
}

// Takes the sum for any place in a tile, also past the matrix's edge.
__device__ inline void deliver(const Params &p, int matrix, int row, int column, Real sum) {
    if (row >= p.rows || column >= p.columns)
        return;
    if (p.partial)
        p.partial[blockIdx.y * p.count + place_in_result(p, matrix, row, column)] = sum;
    else
        finish(p, matrix, row, column, sum);
}
