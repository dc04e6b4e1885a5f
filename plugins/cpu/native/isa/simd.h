/* Vectors of float and int32 lanes, as wide as the instruction set being compiled for.
 *
 * These are GCC's vector extensions, so + - * / & | << and comparisons work lane by lane. A
 * comparison gives a mask: an `ivec` with all bits set in the lanes where it holds.
 */
#pragma once

#include "isa.h"

#include <string.h>

/* Where an x86 instruction has to be named, it is by the builtin that GCC and Clang share: parsing
 * immintrin.h for every file would be a quarter of the whole build. */
#if defined(ISA_AVX512)
#define LANES 16
#elif defined(ISA_AVX2)
#define LANES 8
#elif defined(ISA_NEON) || defined(ISA_BASELINE)
#define LANES 4
#else
#error "simd.h is for the files under isa/"
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")
/* A loop whose count is constant once inlined, so that the arrays it indexes stay in registers. */
#define EACH(index, count) UNROLL for (int index = 0; index < (count); index++)

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
/* At any address, since 8-bit kernels move their bytes as these too. */
typedef float unaligned_vec __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef float unaligned_float __attribute__((aligned(1), may_alias));

/* Subtracting +0 changes no value, not even -0. */
INLINE vec vec_splat(float x) {
    return x - (vec){0};
}
INLINE vec vec_load(const float *source) {
    return *(const unaligned_vec *)source;
}
INLINE void vec_store(float *target, vec x) {
    *(unaligned_vec *)target = x;
}

#if (defined(ISA_AVX2) || defined(ISA_AVX512)) && !defined(ISA_EMULATED)
#define HAS_STREAMING
/* Stores round the caches, to an aligned address. No other thread may read it before the second. */
INLINE void vec_stream(float *target, vec x) {
    __asm__ volatile("vmovntps %1, %0" : "=m"(*(vec *)target) : "v"(x));
}
INLINE void vec_finish_streaming(void) {
    __asm__ volatile("sfence" ::: "memory");
}
#endif

/* 0, 1, 2... Not from an array, or Clang would shuffle by them a lane at a time. */
INLINE ivec vec_lane_numbers(void) {
#if LANES == 16
    return (ivec){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
#elif LANES == 8
    return (ivec){0, 1, 2, 3, 4, 5, 6, 7};
#else
    return (ivec){0, 1, 2, 3};
#endif
}

INLINE vec vec_select(ivec mask, vec if_set, vec if_clear) {
#ifdef ISA_AVX2
    return __builtin_ia32_blendvps256(if_clear, if_set, (vec)mask);
#else
    return (vec)((mask & (ivec)if_set) | (~mask & (ivec)if_clear));
#endif
}

/* The first `count` lanes, from 0 to LANES, and zeros in the rest. Reads no further. */
INLINE vec vec_load_part(const unaligned_float *source, int64_t count) {
#ifdef ISA_AVX2
    return __builtin_ia32_maskloadps256((const vec *)source, vec_lane_numbers() < (int32_t)count);
#elif defined(ISA_AVX512) && !defined(ISA_EMULATED)
    return __builtin_ia32_loadups512_mask((const void *)source, (vec){0},
                                          (uint16_t)((1u << count) - 1));
#elif LANES == 4
    return (vec){count > 0 ? source[0] : 0, count > 1 ? source[1] : 0, count > 2 ? source[2] : 0,
                 count > 3 ? source[3] : 0};
#else
    vec result = {0};
    memcpy(&result, source, (size_t)count * sizeof(float));
    return result;
#endif
}

/* Stores the first `count` lanes, from 0 to LANES. */
INLINE void vec_store_part(unaligned_float *target, vec x, int64_t count) {
#ifdef ISA_AVX2
    /* A masked store is microcoded on AMD's processors. */
    if (count == LANES) {
        vec_store((void *)target, x);
        return;
    }
    typedef float half_vec __attribute__((vector_size(16)));
    half_vec rest = __builtin_ia32_vextractf128_ps256(x, 0);
    if (count & 4) {
        memcpy(target, &rest, sizeof rest);
        rest = __builtin_ia32_vextractf128_ps256(x, 1);
        target += 4;
    }
    if (count & 2) {
        memcpy(target, &rest, 2 * sizeof(float));
        rest = (half_vec){rest[2], rest[3], rest[2], rest[3]};
        target += 2;
    }
    if (count & 1)
        *target = rest[0];
#elif defined(ISA_AVX512) && !defined(ISA_EMULATED)
    __builtin_ia32_storeups512_mask((void *)target, x, (uint16_t)((1u << count) - 1));
#elif LANES == 4
    EACH (lane, LANES) {
        if (lane < count)
            target[lane] = x[lane];
    }
#else
    memcpy(target, &x, (size_t)count * sizeof(float));
#endif
}

/* As the two above, but `count` may exceed LANES: the number of elements left in a row. */
INLINE vec vec_load_upto(const float *source, int64_t count) {
    return __builtin_expect(count >= LANES, 1) ? vec_load(source) : vec_load_part(source, count);
}

INLINE void vec_store_upto(float *target, vec x, int64_t count) {
    if (__builtin_expect(count >= LANES, 1))
        vec_store(target, x);
    else
        vec_store_part(target, x, count);
}

#if defined(ISA_AVX512) && !defined(ISA_EMULATED)
#define HAS_MASKS 1 /* a partial load or store costs no more than a whole one */
#ifdef __clang__
#define EXTREME_512(name, a, b) __builtin_ia32_##name##ps512(a, b, 4)
#else
#define EXTREME_512(name, a, b) __builtin_ia32_##name##ps512_mask(a, b, (vec){0}, -1, 4)
#endif
#else
#define HAS_MASKS 0
#endif

/* `x` raised to `low`. A NaN in `x` stays; one in `low` is ignored. */
INLINE vec vec_at_least(vec x, vec low) {
#ifdef ISA_AVX2
    return __builtin_ia32_maxps256(low, x);
#elif HAS_MASKS
    return EXTREME_512(max, low, x);
#else
    return vec_select(low > x, low, x);
#endif
}

/* `x` lowered to `high`, on the same terms. */
INLINE vec vec_at_most(vec x, vec high) {
#ifdef ISA_AVX2
    return __builtin_ia32_minps256(high, x);
#elif HAS_MASKS
    return EXTREME_512(min, high, x);
#else
    return vec_select(high < x, high, x);
#endif
}

INLINE vec vec_clamp(vec x, float low, float high) {
    return vec_at_most(vec_at_least(x, vec_splat(low)), vec_splat(high));
}

/* NaN if either is, as in NumPy. */
INLINE vec vec_max(vec a, vec b) {
    return vec_select(b != b, b, vec_at_least(a, b));
}
INLINE vec vec_min(vec a, vec b) {
    return vec_select(b != b, b, vec_at_most(a, b));
}

INLINE vec vec_abs(vec x) {
    return (vec)((ivec)x & INT32_MAX);
}

INLINE vec vec_copysign(vec magnitude, vec sign) {
    return (vec)((ivec)vec_abs(magnitude) | ((ivec)sign & INT32_MIN));
}

INLINE vec vec_from_int(ivec x) {
    return __builtin_convertvector(x, vec);
}

/* To the nearest integer, and to the even one of two. */
INLINE vec vec_round(vec x) {
    vec size = vec_abs(x); /* floats from 2^23 up have no fraction */
    return vec_select(size < 0x1p23f, vec_copysign(size + 0x1p23f - 0x1p23f, x), x);
}

INLINE vec vec_sqrt(vec x) {
    for (int lane = 0; lane < LANES; lane++) /* compiles to one instruction */
        x[lane] = __builtin_sqrtf(x[lane]);
    return x;
}

/* Lane i of the result is lane `from[i]` of `x`. `from` need not be constant. */
INLINE vec vec_permute(vec x, ivec from) {
#ifndef __clang__
    return __builtin_shuffle(x, from);
#elif HAS_MASKS
    return __builtin_ia32_permvarsf512(x, from);
#elif defined(ISA_AVX2)
    return __builtin_ia32_permvarsf256(x, from);
#else
    vec result;
    EACH (i, LANES)
        result[i] = x[from[i] & (LANES - 1)];
    return result;
#endif
}

/* Lane i of the result is lane `from[i]` of `low` and `high` together. `from` is constant. */
INLINE vec vec_shuffle(vec low, vec high, ivec from) {
#ifndef __clang__
    return __builtin_shuffle(low, high, from);
#elif HAS_MASKS
    return __builtin_ia32_vpermi2varps512(low, from, high);
#elif defined(ISA_AVX2)
    return vec_select(from < LANES, vec_permute(low, from), vec_permute(high, from));
#else
    vec result;
    EACH (i, LANES)
        result[i] = from[i] < LANES ? low[from[i] % LANES] : high[from[i] % LANES];
    return result;
#endif
}

/* Each lane exchanged with the one whose number differs in `bit`. */
#define VEC_SWAP(x, bit) vec_shuffle(x, x, vec_lane_numbers() ^ (bit))

INLINE float vec_sum(vec x) {
    UNROLL for (int bit = LANES / 2; bit; bit /= 2) x += VEC_SWAP(x, bit);
    return x[0];
}

/* The largest lane, or NaN if there is one. */
INLINE float vec_largest(vec x) {
    UNROLL for (int bit = LANES / 2; bit; bit /= 2) x = vec_max(x, VEC_SWAP(x, bit));
    return x[0];
}

/* Transposes LANES rows of LANES lanes, by interleaving the two halves log2(LANES) times. */
INLINE void vec_transpose(vec rows[LANES]) {
    const ivec lane = vec_lane_numbers(), low = (lane >> 1) + (lane & 1) * LANES;
    UNROLL for (int round = 1; round < LANES; round *= 2) {
        vec mixed[LANES];
        UNROLL for (int i = 0; i < LANES / 2; i++) {
            mixed[2 * i] = vec_shuffle(rows[i], rows[i + LANES / 2], low);
            mixed[2 * i + 1] = vec_shuffle(rows[i], rows[i + LANES / 2], low + LANES / 2);
        }
        UNROLL for (int i = 0; i < LANES; i++) rows[i] = mixed[i];
    }
}
