// A convolution whose groups are too narrow for tiles, such as a depthwise one. One thread takes
// each output element; `column_tiles` divides by the columns, and `row_tiles` by the groups.
#include "product.cuh"

enum { THREADS = 256 };

extern "C" __global__ void __launch_bounds__(THREADS) direct_product(Params p) {
    int row = element_index(p.count);
    if (row < 0)
        return;
    int column = p.column_tiles.split(row), group = p.row_tiles.split(row);
    Row window(p, group, row);
    const T *weights = find_column(p, group, column);
    Real sum = 0;
    for (int k = 0; k < p.depth; k++) {
        const T *value = window.find(p, k);
        sum += (value ? Real(*value) : 0) * Real(weights[k * p.b_depth]);
    }
    finish(p, group, row, column, sum);
}
