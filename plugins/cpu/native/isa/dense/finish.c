/* The two passes of an epilogue, for any activation and rows of any length. */
#include "isa/dense/tile.h"
#include "isa/simd_math.h"

void ISA_NAME(store_sums)(const void *sums, const Rows *target, const Epilogue *epilogue) {
    const vec *data = sums;
    const float *bias = epilogue->bias, *residual = epilogue->residual;
    const int64_t *offsets = target->offsets;
    int64_t rows = target->rows, columns = target->columns, vectors = (columns + LANES - 1) / LANES;
    float *c = target->c;
    Bounds bounds = clip_bounds(epilogue);
    for (int64_t column = 0; column < columns; column += LANES, data++) {
        int64_t left = columns - column;
        vec base = bias ? vec_load_upto(bias + column, left) : (vec){0};
        for (int64_t row = 0; row < rows; row++) {
            vec sum = data[row * vectors] + base;
            if (residual)
                sum += vec_load_upto(residual + offsets[row] + column, left);
            vec_store_upto(c + offsets[row] + column, vec_clamp(sum, bounds.low, bounds.high),
                           left);
        }
    }
}

INLINE void activate(vec *x, int count, int32_t activation, float alpha, float beta) {
    vec gates[INTERLEAVE];
    switch (activation) {
    case ACTIVATION_CLIP:
        EACH (i, count)
            x[i] = vec_clamp(x[i], alpha, beta);
        break;
    case ACTIVATION_LEAKY_RELU:
        EACH (i, count)
            x[i] = vec_select(x[i] < 0, x[i] * alpha, x[i]);
        break;
    case ACTIVATION_HARD_SIGMOID:
        EACH (i, count)
            x[i] = vec_clamp(x[i] * alpha + beta, 0, 1);
        break;
    case ACTIVATION_HARD_SWISH:
        EACH (i, count)
            x[i] *= vec_clamp(x[i] * alpha + beta, 0, 1);
        break;
    case ACTIVATION_SIGMOID:
        vecs_sigmoid(x, count);
        break;
    case ACTIVATION_SWISH:
        EACH (i, count)
            gates[i] = x[i] * alpha;
        vecs_gate(x, gates, count);
        break;
    case ACTIVATION_TANH:
        vecs_tanh(x, count);
        break;
    case ACTIVATION_GELU:
        vecs_gelu(x, count);
        break;
    case ACTIVATION_GELU_TANH:
        vecs_gelu_tanh(x, count);
        break;
    }
}

/* GELU is too long for the processor to overlap one round with the next, but its halves are not.
 * Returns how many elements it did. */
static int64_t gelu_in_halves(float *target, const float *source, int64_t count) {
    enum { ROUND = INTERLEAVE * LANES };
    if (count < ROUND)
        return 0;
    vec x[INTERLEAVE], tails[INTERLEAVE], next[INTERLEAVE];
    EACH (v, INTERLEAVE)
        x[v] = vec_load(source + v * LANES);
    vecs_normal_tail(next, x, INTERLEAVE);
    int64_t i = 0;
    for (; i + ROUND <= count; i += ROUND) {
        EACH (v, INTERLEAVE)
            tails[v] = next[v];
        if (i + 2 * ROUND <= count) {
            EACH (v, INTERLEAVE)
                x[v] = vec_load(source + i + ROUND + v * LANES);
            vecs_normal_tail(next, x, INTERLEAVE);
        }
        EACH (v, INTERLEAVE)
            x[v] = vec_load(source + i + v * LANES);
        vecs_gelu_from_tail(x, tails, INTERLEAVE);
        EACH (v, INTERLEAVE)
            vec_store(target + i + v * LANES, x[v]);
    }
    return i;
}

INLINE void activate_all(float *target, const float *source, int64_t count, int32_t activation,
                         float alpha, float beta) {
    vec x[INTERLEAVE];
    int64_t i = activation == ACTIVATION_GELU ? gelu_in_halves(target, source, count) : 0;
    for (; activation != ACTIVATION_GELU && i + INTERLEAVE * LANES <= count;
         i += INTERLEAVE * LANES) {
        EACH (v, INTERLEAVE)
            x[v] = vec_load(source + i + v * LANES);
        activate(x, INTERLEAVE, activation, alpha, beta);
        EACH (v, INTERLEAVE)
            vec_store(target + i + v * LANES, x[v]);
    }
    for (; i < count; i += LANES) {
        x[0] = vec_load_upto(source + i, count - i);
        activate(x, 1, activation, alpha, beta);
        vec_store_upto(target + i, x[0], count - i);
    }
}

void ISA_NAME(activate_floats)(float *target, const float *source, int64_t count,
                               const Epilogue *epilogue) {
#define LOOP(activation)                                                                           \
    case activation:                                                                               \
        activate_all(target, source, count, activation, epilogue->alpha, epilogue->beta);          \
        break
    switch (epilogue->activation) {
        LOOP(ACTIVATION_NONE);
        LOOP(ACTIVATION_CLIP);
        LOOP(ACTIVATION_LEAKY_RELU);
        LOOP(ACTIVATION_HARD_SIGMOID);
        LOOP(ACTIVATION_HARD_SWISH);
        LOOP(ACTIVATION_SIGMOID);
        LOOP(ACTIVATION_SWISH);
        LOOP(ACTIVATION_TANH);
        LOOP(ACTIVATION_GELU);
        LOOP(ACTIVATION_GELU_TANH);
    }
}

void ISA_NAME(second_pass)(const Rows *rows, const Epilogue *epilogue) {
    for (int64_t row = 0; row < rows->rows;) {
        int64_t offset = rows->offsets[row], count = 0;
        for (; row < rows->rows && rows->offsets[row] == offset + count; row++)
            count += rows->columns; /* rows that follow one another are one long run */
        float *results = rows->c + offset;
        if (epilogue->activation > ACTIVATION_CLIP)
            ISA_NAME(activate_floats)(results, results, count, epilogue);
        for (int64_t i = 0; epilogue->late_residual && i < count; i += LANES) {
            vec addend = vec_load_upto(epilogue->late_residual + offset + i, count - i);
            vec_store_upto(results + i, vec_load_upto(results + i, count - i) + addend, count - i);
        }
    }
}
