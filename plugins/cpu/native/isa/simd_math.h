/* Elementary functions of vectors, to a few units in the last place, with libm's results for NaN,
 * infinities and subnormal numbers. The polynomials are minimax fits, highest power first. */
#ifndef SIMD_MATH_H
#define SIMD_MATH_H

#include "simd.h"

INLINE vec vec_horner(vec x, const float *coefficients, int count) {
    vec sum = vec_splat(coefficients[0]);
    UNROLL for (int i = 1; i < count; i++) sum = sum * x + coefficients[i];
    return sum;
}

#define POLYNOMIAL(x, ...)                                                                         \
    vec_horner(x, (const float[]){__VA_ARGS__}, sizeof((float[]){__VA_ARGS__}) / sizeof(float))

/* Adding this rounds a small float to an integer, and leaves that integer in the sum's low bits. */
#define ROUNDER 0x1.8p23f
#define LOG2_E 1.44269504f
/* ln 2 in two parts. The first is short, so that its product with an exponent is exact. */
#define LN2_HIGH 0.693359375f
#define LN2_LOW -2.12194440e-4f

/* 2 to the power of `n`, from -126 to 127; 0 for -127. Only the low nine bits of `n` count. */
INLINE vec vec_power_of_two(ivec n) {
    return (vec)(((uvec)n + 127) << 23);
}

/* exp(x) / 2^n, where n is the integer nearest to x / ln 2. */
INLINE vec vec_exp_fraction(vec x, vec n) {
    vec r = x - n * LN2_HIGH - n * LN2_LOW;
    return POLYNOMIAL(r, 0.0013814602f, 0.00836871534f, 0.0416683879f, 0.166665206f, 0.499999934f,
                      1, 1);
}

INLINE vec vec_exp(vec x) {
    x = vec_clamp(x, -105, 89); /* beyond these the result is 0 or infinite */
    vec rounded = x * LOG2_E + ROUNDER;
    ivec n = (ivec)rounded - (ivec)vec_splat(ROUNDER), half = n >> 1;
    /* Two factors reach both the subnormal numbers and infinity. */
    return vec_exp_fraction(x, rounded - ROUNDER) * vec_power_of_two(half) *
           vec_power_of_two(n - half);
}

/* Faster, for x <= 0. Results too small to be normal floats become 0. */
INLINE vec vec_exp_negative(vec x) {
    x = vec_at_least(x, vec_splat(-88));
    vec rounded = x * LOG2_E + ROUNDER;
    return vec_exp_fraction(x, rounded - ROUNDER) * vec_power_of_two((ivec)rounded);
}

/* 2^x for x from -127 (which gives 0) to 127. */
INLINE vec vec_exp2_bounded(vec x) {
    vec rounded = x + ROUNDER, r = x - (rounded - ROUNDER);
    return vec_power_of_two((ivec)rounded) * POLYNOMIAL(r, 0.00132647271f, 0.00967151286f,
                                                        0.0555073375f, 0.240222421f, 0.693146978f,
                                                        1);
}

INLINE vec vec_log(vec x) {
    const int32_t sqrt_half_bits = 0x3f3504f3;
    ivec subnormal = x < 0x1p-126f;
    ivec bits = (ivec)vec_select(subnormal, x * 0x1p24f, x);
    /* x = m * 2^n with m between the square roots of 1/2 and 2; log m = 2 atanh(s). */
    ivec n = (bits - sqrt_half_bits) >> 23;
    vec m = (vec)((uvec)bits - ((uvec)n << 23)), exponent = vec_from_int(n - (subnormal & 24));
    vec s = (m - 1) / (m + 1), square = s * s;
    vec series = 2 * s + s * square * POLYNOMIAL(square, 2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3);
    vec result = series + exponent * LN2_LOW + exponent * LN2_HIGH;
    result = vec_select(x < __builtin_inff(), result, x);
    result = vec_select(x == 0, vec_splat(-__builtin_inff()), result);
    return vec_select(x < 0, vec_splat(__builtin_nanf("")), result);
}

INLINE vec vec_sigmoid(vec x) {
    vec small = vec_exp(-vec_abs(x));
    return vec_select(x < 0, small, vec_splat(1)) / (1 + small);
}

INLINE vec vec_tanh(vec x) {
    vec size = vec_abs(x), square = x * x;
    vec near = size + size * square *
                          POLYNOMIAL(square, -0.00590586586f, 0.0208053825f, -0.053786683f,
                                     0.133319582f, -0.333332993f);
    vec small = vec_exp_negative(-2 * size);
    return vec_copysign(vec_select(size < 0.6f, near, (1 - small) / (1 + small)), x);
}

INLINE vec vec_erf(vec x) {
    vec size = vec_at_most(vec_abs(x), vec_splat(4)); /* erf(4) rounds to 1 */
    vec near = size * POLYNOMIAL(size * size, -0.000611129408f, 0.00501622885f, -0.0267819573f,
                                 0.1128223f, -0.376125324f, 1.12837916f);
    vec log2_erfc = POLYNOMIAL(size, 0.000238899218f, -0.00399552561f, 0.0306208996f, -0.147189661f,
                               -0.922134904f, -1.62532684f, -0.000629553461f);
    return vec_copysign(vec_select(size < 0.9f, near, 1 - vec_exp2_bounded(log2_erfc)), x);
}

/* x times the normal distribution function. The tail is computed directly, where 1 + erf would
 * cancel. The error is below 2e-7 of max(1, |x|), and below 2% of the result however small. */
INLINE vec vec_gelu(vec x) {
    vec size = vec_at_most(vec_abs(x), vec_splat(13.1f));
    vec log2_tail = POLYNOMIAL(size, -3.36774425e-09f, 1.64346384e-07f, -3.18916007e-06f,
                               3.04359983e-05f, -0.000124136859f, -0.000306050184f, 0.00729061188f,
                               -0.0526476671f, -0.459163402f, -1.1511094f, -1);
    vec tail = vec_exp2_bounded(vec_at_least(log2_tail, vec_splat(-127)));
    return x * vec_select(x < 0, tail, 1 - tail);
}

/* GELU's tanh approximation, as 1 + tanh(u) = 2 sigmoid(2u). */
INLINE vec vec_gelu_tanh(vec x) {
    const float twice_root = 1.59576912f; /* 2 sqrt(2 / pi) */
    return x * vec_sigmoid(x * (x * x * (twice_root * 0.044715f) + twice_root));
}

#endif
