/* One row times a matrix that is not packed: each element is used once, so packing cannot pay. */
#include "isa/dense/tile.h"

enum { STREAMS = 4 }; /* rows or columns of the matrix that are read at once */

INLINE void dot_columns(int count, const float *a, int64_t depth, const float *b, int64_t stride,
                        float *sums) {
    vec totals[STREAMS] = {0};
    for (int64_t k = 0; k < depth; k += LANES)
        EACH (i, count)
            totals[i] +=
                vec_load_upto(a + k, depth - k) * vec_load_upto(b + i * stride + k, depth - k);
    EACH (i, count)
        sums[i] = vec_sum(totals[i]);
}

INLINE void add_rows(int count, const float *a, const float *b, int64_t stride, int64_t columns,
                     float *sums) {
    for (int64_t column = 0; column < columns; column += LANES) {
        vec sum = {0};
        EACH (i, count)
            sum += a[i] * vec_load_upto(b + i * stride + column, columns - column);
        vec_store(sums + column, vec_load(sums + column) + sum);
    }
}

void ISA_NAME(multiply_unpacked_row)(const Strip *strip, const Matrix *matrix, Slab slab) {
    _Alignas(vec) float sums[UNPACKED_COLUMNS];
    memset(sums, 0, round_up(slab.columns, LANES) * sizeof(float));
    const float *a = strip->a[0] + slab.first_row;
    const float *b = matrix->data + slab.first_row * matrix->row_stride +
                     slab.first_column * matrix->column_stride;
    int64_t i = 0;
    if (matrix->row_stride == 1) {
        int64_t stride = matrix->column_stride;
        for (; i + STREAMS <= slab.columns; i += STREAMS)
            dot_columns(STREAMS, a, slab.rows, b + i * stride, stride, sums + i);
        for (; i < slab.columns; i++)
            dot_columns(1, a, slab.rows, b + i * stride, stride, sums + i);
    } else {
        int64_t stride = matrix->row_stride;
        for (; i + STREAMS <= slab.rows; i += STREAMS)
            add_rows(STREAMS, a + i, b + i * stride, stride, slab.columns, sums);
        for (; i < slab.rows; i++)
            add_rows(1, a + i, b + i * stride, stride, slab.columns, sums);
    }
    for (int64_t column = 0; matrix->scales && column < slab.columns; column++)
        sums[column] *= matrix->scales[slab.first_column + column];
    ISA_NAME(store_sums)(sums, &(Rows){strip->c, strip->c_offsets, 1, slab.columns},
                         &strip->epilogue);
}
