// Adds the parts of a product's sums, always in one order. `column_tiles` divides by the columns,
// `row_tiles` by the rows, and `depth` is the number of parts.
#include "product.cuh"

enum { THREADS = 256 };

extern "C" __global__ void __launch_bounds__(THREADS) finish_product(Params p) {
    int matrix = element_index(p.count);
    if (matrix < 0)
        return;
    int column = p.column_tiles.split(matrix), row = p.row_tiles.split(matrix);
    Real sum = 0;
    for (int part = 0; part < p.depth; part++)
        sum += p.partial[part * p.count + place_in_result(p, matrix, row, column)];
    finish(p, matrix, row, column, sum);
}
