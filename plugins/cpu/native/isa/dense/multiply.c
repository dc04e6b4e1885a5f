/* The float32 kernels: a tile of sums stays in registers while a slab of B streams through. */
#include "isa/dense/tile.h"

enum {
    NEAR_ROWS = 8, /* B is fetched into L1 this many rows before it is used */
    /* A single row needs eight sums in flight to hide the latency of a multiply-add. */
    ROW_VECTORS = 8,
    ROW_PANELS = ROW_VECTORS / TILE_VECTORS,
};

/* Does `count` tiles from row `first`. Returns how far the prefetch has come. */
INLINE uintptr_t multiply_tiles(int rows, int vectors, const Strip *strip, int64_t first,
                                int64_t count, uintptr_t ahead) {
    const int64_t ahead_step = strip->ahead_step;
    const int lines = (vectors * sizeof(vec) + CACHE_LINE - 1) / CACHE_LINE;
    for (; count > 0; count--, first += rows) {
        const int64_t *offsets = strip->c_offsets + first;
        const float *residual = strip->epilogue.residual ? strip->epilogue.residual : strip->c;
        const float *a[TILE_ROWS], *b = strip->b;
        vec sums[MOST_SUMS];
        EACH (row, rows) {
            a[row] = strip->a[first + row];
            EACH (line, lines)
                __builtin_prefetch((const char *)(residual + offsets[row]) + line * CACHE_LINE);
        }
        EACH (i, rows * vectors)
            sums[i] = (vec){0};
        for (const Span *span = strip->spans; span < strip->spans + strip->span_count; span++) {
            int64_t k = span->begin, end = span->end;
            do {
                vec weights[TILE_VECTORS];
                EACH (v, vectors)
                    weights[v] = vec_load(b + v * LANES);
                EACH (line, lines)
                    __builtin_prefetch((const char *)b + NEAR_ROWS * vectors * sizeof(vec) +
                                       line * CACHE_LINE);
                __builtin_prefetch((const void *)ahead, 0, 2);
                EACH (row, rows)
                    EACH (v, vectors)
                        sums[row * vectors + v] += a[row][k] * weights[v];
                b += vectors * LANES;
                ahead += ahead_step;
                KEEP_IN_REGISTER(b);
                KEEP_IN_REGISTER(ahead);
            } while (++k < end);
        }
        KEEP_IN_REGISTER(offsets);
        finish_tile(rows, vectors, sums, strip->columns, strip->c, offsets, &strip->epilogue);
    }
    return ahead;
}

typedef uintptr_t TileKernel(const Strip *strip, int64_t first, int64_t count, uintptr_t ahead);

#define DEFINE_KERNEL(rows, vectors)                                                               \
    static uintptr_t tiles_##rows##x##vectors(const Strip *strip, int64_t first, int64_t count,    \
                                              uintptr_t ahead) {                                   \
        return multiply_tiles(rows, vectors, strip, first, count, ahead);                          \
    }
EACH_TILE(DEFINE_KERNEL)

#define LIST_KERNEL(rows, vectors) [vectors - 1][rows - 1] = tiles_##rows##x##vectors,
static TileKernel *const kernels[TILE_VECTORS][TILE_ROWS] = {EACH_TILE(LIST_KERNEL)};

/* One row times ROW_PANELS panels. Memory bounds it, and delivers several streams faster than one.
 */
static void multiply_row(const Strip *strip) {
    enum { AHEAD_FLOATS = 64 };
    const float *a = strip->a[0], *b = strip->b;
    const int64_t stride = strip->panel_stride;
    vec sums[ROW_VECTORS] = {0};
    for (const Span *span = strip->spans; span < strip->spans + strip->span_count; span++)
        for (int64_t k = span->begin; k < span->end; k++, b += PANEL_WIDTH)
            EACH (panel, ROW_PANELS)
                EACH (v, TILE_VECTORS) {
                    const float *weights = b + panel * stride + v * LANES;
                    if (v * sizeof(vec) % CACHE_LINE == 0)
                        __builtin_prefetch(weights + AHEAD_FLOATS);
                    sums[panel * TILE_VECTORS + v] += a[k] * vec_load(weights);
                }
    finish_tile(1, ROW_VECTORS, sums, strip->columns, strip->c, strip->c_offsets, &strip->epilogue);
}

static void multiply(const Strip *strip) {
    if (strip->columns > PANEL_WIDTH) {
        multiply_row(strip);
        return;
    }
    TileKernel *const *by_height = kernels[(strip->columns - 1) / LANES];
    Tiling tiling = tile_rows(strip->rows);
    uintptr_t ahead = by_height[tiling.height - 1](strip, 0, tiling.tall, strip->ahead);
    if (tiling.lower)
        by_height[tiling.height - 2](strip, tiling.tall * tiling.height, tiling.lower, ahead);
}

/* Packs `columns` columns, at most a vector's worth, into rows that lie `width` apart. */
static void pack_columns(Matrix matrix, int64_t rows, int64_t columns, int64_t width,
                         float *target) {
    const float *source = matrix.data;
    vec scales = matrix.scales ? vec_load_upto(matrix.scales, columns) : vec_splat(1);
    int64_t row = 0;
    if (matrix.column_stride == 1)
        for (; row < rows; row++)
            vec_store(target + row * width,
                      scales * vec_load_upto(source + row * matrix.row_stride, columns));
    else if (matrix.row_stride == 1)
        for (; row + LANES <= rows; row += LANES) {
            vec square[LANES];
            EACH (i, LANES)
                square[i] =
                    i < columns ? vec_load(source + i * matrix.column_stride + row) : (vec){0};
            vec_transpose(square);
            EACH (i, LANES)
                vec_store(target + (row + i) * width, scales * square[i]);
        }
    for (; row < rows; row++)
        for (int64_t i = 0; i < LANES; i++)
            target[row * width + i] =
                i < columns ? scales[i] * source[row * matrix.row_stride + i * matrix.column_stride]
                            : 0;
}

static void pack(const void *source, Slab slab, float *target) {
    int64_t width = round_up(slab.columns, LANES);
    for (int64_t column = 0; column < slab.columns; column += LANES) {
        Matrix part = *(const Matrix *)source;
        part.data +=
            slab.first_row * part.row_stride + (slab.first_column + column) * part.column_stride;
        if (part.scales)
            part.scales += slab.first_column + column;
        pack_columns(part, slab.rows, min_i64(LANES, slab.columns - column), width,
                     target + column);
    }
}

const GemmKernels ISA_NAME(gemm_kernels) = {LANES,
                                            PANEL_WIDTH,
                                            ROW_PANELS,
                                            multiply,
                                            pack,
                                            ISA_NAME(second_pass),
                                            ISA_NAME(multiply_unpacked_row)};
