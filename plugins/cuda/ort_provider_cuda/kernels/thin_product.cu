// A product with few rows, as in decoding, whose time is that of reading b once. A warp takes a
// column. Rows of a and columns of b are dense, and aligned to a Pack.
#include "product.cuh"

enum { THREADS = 128, MOST_ROWS = 4, WIDTH = 16 / sizeof(T) };

extern "C" __global__ void __launch_bounds__(THREADS) thin_product(Params p) {
    Tile tile(p, MOST_ROWS, THREADS / WARP);
    int column = tile.column + threadIdx.x / WARP, lane = threadIdx.x % WARP;
    const T *a = p.a + p.a_matrices.offset(tile.matrix), *b = find_column(p, tile.matrix, column);
    if (!b)
        return;
    Real sums[MOST_ROWS] = {};
    for (int k = lane * WIDTH; k < p.depth; k += WARP * WIDTH) {
        auto weights = load<WIDTH>(b + k);
#pragma unroll
        for (int row = 0; row < MOST_ROWS; row++) {
            if (row >= p.rows)
                break;
            auto values = load<WIDTH>(a + row * p.a_row + k);
#pragma unroll
            for (int i = 0; i < WIDTH; i++)
                sums[row] += Real(values.at[i]) * Real(weights.at[i]);
        }
    }
#pragma unroll
    for (int row = 0; row < MOST_ROWS; row++) {
        if (row >= p.rows)
            break;
        Real sum = across<Sum, WARP>(sums[row]);
        if (lane == 0)
            finish(p, tile.matrix, row, column, sum);
    }
}
