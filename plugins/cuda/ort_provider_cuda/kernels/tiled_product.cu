// The plain product, for any strides and any GPU. The fast paths are checked against it.
#include "product.cuh"

// A thread keeps PATCH x PATCH sums, and loads PATCH elements of each operand at every step.
enum { SIDE = 16, PATCH = 4, TILE = SIDE * PATCH, THREADS = SIDE * SIDE, STEP = SIDE };

extern "C" __global__ void __launch_bounds__(THREADS) tiled_product(Params p) {
    // The odd width spreads a column's elements over the banks.
    __shared__ Real a_tile[STEP][TILE + 1], b_tile[STEP][TILE + 1];
    Tile tile(p, TILE, TILE);
    int fast = threadIdx.x % SIDE, slow = threadIdx.x / SIDE;
    // Neighbouring threads load along whichever axis of b is dense.
    int b_k = p.b_depth == 1 ? fast : slow, b_line = p.b_depth == 1 ? slow : fast;
    Row rows[PATCH];
    const T *columns[PATCH];
#pragma unroll
    for (int i = 0; i < PATCH; i++) {
        rows[i] = Row(p, tile.matrix, tile.row + slow + i * SIDE);
        columns[i] = find_column(p, tile.matrix, tile.column + b_line + i * SIDE);
    }
    bool has_results = tile.row + slow < p.rows && tile.column + fast < p.columns;

    Real sums[PATCH][PATCH] = {};
    for (int k = tile.begin; k < tile.end; k += STEP) {
#pragma unroll
        for (int i = 0; i < PATCH; i++) {
            const T *a = k + fast < tile.end ? rows[i].find(p, k + fast) : nullptr;
            bool has_b = k + b_k < tile.end && columns[i];
            a_tile[fast][slow + i * SIDE] = a ? Real(*a) : 0;
            b_tile[b_k][b_line + i * SIDE] = has_b ? Real(columns[i][(k + b_k) * p.b_depth]) : 0;
        }
        __syncthreads();
        if (has_results) {
#pragma unroll
            for (int step = 0; step < STEP; step++)
#pragma unroll
                for (int i = 0; i < PATCH; i++)
#pragma unroll
                    for (int j = 0; j < PATCH; j++)
                        sums[i][j] += a_tile[step][slow + i * SIDE] * b_tile[step][fast + j * SIDE];
        }
        __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < PATCH; i++)
#pragma unroll
        for (int j = 0; j < PATCH; j++)
            deliver(p, tile.matrix, tile.row + slow + i * SIDE, tile.column + fast + j * SIDE,
                    sums[i][j]);
}
