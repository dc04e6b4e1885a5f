/* Epilogues in general: any activation, and rows of any length. */
#include "isa/dense/tile.h"
#include "isa/simd_math.h"

INLINE vec activate(vec x, int32_t activation, float alpha, float beta) {
    switch (activation) {
    case ACTIVATION_CLIP:
        return vec_clamp(x, alpha, beta);
    case ACTIVATION_LEAKY_RELU:
        return vec_select(x < 0, x * alpha, x);
    case ACTIVATION_HARD_SIGMOID:
        return vec_clamp(x * alpha + beta, 0, 1);
    case ACTIVATION_HARD_SWISH:
        return x * vec_clamp(x * alpha + beta, 0, 1);
    case ACTIVATION_SIGMOID:
        return vec_sigmoid(x);
    case ACTIVATION_SWISH:
        return x * vec_sigmoid(x * alpha);
    case ACTIVATION_TANH:
        return vec_tanh(x);
    case ACTIVATION_GELU:
        return vec_gelu(x);
    case ACTIVATION_GELU_TANH:
        return vec_gelu_tanh(x);
    default:
        return x;
    }
}

/* `target` may be `source`. Each activation gets a loop of its own. */
static void activate_vectors(float *target, const float *source, int64_t count,
                             const Epilogue *epilogue) {
    float alpha = epilogue->alpha, beta = epilogue->beta;
#define LOOP(activation)                                                                           \
    case activation:                                                                               \
        for (int64_t i = 0; i < count * LANES; i += LANES)                                         \
            vec_store(target + i, activate(vec_load(source + i), activation, alpha, beta));        \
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

void ISA_NAME(activate_floats)(float *target, const float *source, int64_t count,
                               const Epilogue *epilogue) {
    int64_t whole = count / LANES * LANES;
    activate_vectors(target, source, count / LANES, epilogue);
    if (whole < count) {
        vec last = vec_load_part(source + whole, count - whole);
        activate_vectors((float *)&last, (const float *)&last, 1, epilogue);
        vec_store_part(target + whole, last, count - whole);
    }
}

/* In one pass. */
static void finish_simply(const Sums *sums, const Epilogue *epilogue) {
    const vec *data = (const vec *)sums->data;
    const float *bias = epilogue->bias, *residual = epilogue->residual;
    const int64_t *offsets = sums->offsets;
    int64_t rows = sums->rows, columns = sums->columns, vectors = (columns + LANES - 1) / LANES;
    float *c = sums->c;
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

void ISA_NAME(finish_sums)(const Sums *sums, const Epilogue *epilogue) {
    vec *data = (vec *)sums->data;
    const float *bias = epilogue->bias, *residual = epilogue->residual;
    const float *late = epilogue->late_residual;
    const int64_t *offsets = sums->offsets;
    int64_t rows = sums->rows, columns = sums->columns, vectors = (columns + LANES - 1) / LANES;
    float *c = sums->c;
    if (is_simple(epilogue)) {
        finish_simply(sums, epilogue);
        return;
    }
    for (int64_t v = 0, column = 0; v < vectors; v++, column += LANES) {
        int64_t left = columns - column;
        vec base = bias ? vec_load_upto(bias + column, left) : (vec){0};
        if (residual)
            for (int64_t row = 0; row < rows; row++)
                data[row * vectors + v] +=
                    base + vec_load_upto(residual + offsets[row] + column, left);
        else if (bias)
            for (int64_t row = 0; row < rows; row++)
                data[row * vectors + v] += base;
    }
    if (epilogue->activation != ACTIVATION_NONE)
        activate_vectors(sums->data, sums->data, rows * vectors, epilogue);
    for (int64_t v = 0, column = 0; v < vectors; v++, column += LANES) {
        int64_t left = columns - column;
        for (int64_t row = 0; row < rows; row++) {
            vec result = data[row * vectors + v];
            if (late)
                result += vec_load_upto(late + offsets[row] + column, left);
            vec_store_upto(c + offsets[row] + column, result, left);
        }
    }
}
