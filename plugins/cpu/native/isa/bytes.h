/* Vectors of bytes, and the way between them and four vectors of 32-bit lanes.
 *
 * x86 narrows and widens each 16 bytes apart. So the four vectors of one vector of bytes are
 * "woven": they take turns, four channels at a time. With 16-byte vectors that is the plain order.
 */
#pragma once

#include "isa/simd_math.h"

#if defined(__AVX512BW__)
#include <immintrin.h>
#define X86(name) _mm512_##name
typedef __m512i Register;
#elif defined(ISA_AVX2)
#include <immintrin.h>
#define X86(name) _mm256_##name
typedef __m256i Register;
#elif defined(__SSE2__) && LANES == 4
#include <emmintrin.h>
#define X86(name) _mm_##name
typedef __m128i Register;
#elif defined(__aarch64__)
#include <arm_neon.h>
#define ARM
#endif

enum { BYTE_LANES = 4 * LANES };
typedef uint8_t bytes __attribute__((vector_size(BYTE_LANES)));
typedef int16_t shorts __attribute__((vector_size(BYTE_LANES)));
typedef uint16_t ushorts __attribute__((vector_size(BYTE_LANES)));

/* The channel in a lane of one of four woven vectors. */
INLINE int woven_channel(int vector, int lane) {
    return lane / 4 * 16 + vector * 4 + lane % 4;
}

INLINE ivec ints_load(const void *source) {
    return (ivec)vec_load(source);
}

INLINE bytes bytes_splat(int32_t x) {
    return (uint8_t)x + (bytes){0};
}

#ifdef __AVX512BW__
/* In a loop the compiler works this out once, where it would test the count on every turn. */
INLINE uint64_t first_bits(int64_t count) {
    return UINT64_MAX >> (BYTE_LANES - (count < BYTE_LANES ? count : BYTE_LANES));
}
#endif

/* `count` is positive, and may exceed BYTE_LANES. The lanes beyond it are 0. */
INLINE bytes bytes_load_upto(const uint8_t *source, int64_t count) {
#ifdef __AVX512BW__
    return (bytes)_mm512_maskz_loadu_epi8(first_bits(count), source);
#else
    if (__builtin_expect(count >= BYTE_LANES, 1))
        return (bytes)vec_load((const float *)source);
    if (count % 4 == 0)
        return (bytes)vec_load_part((const float *)source, count / 4);
    bytes result = {0};
    memcpy(&result, source, count);
    return result;
#endif
}

INLINE void bytes_store_upto(uint8_t *target, bytes x, int64_t count) {
#ifdef __AVX512BW__
    _mm512_mask_storeu_epi8(target, first_bits(count), (Register)x);
#else
    if (__builtin_expect(count >= BYTE_LANES, 1))
        vec_store((float *)target, (vec)x);
    else if (count % 4 == 0)
        vec_store_part((float *)target, (vec)x, count / 4);
    else
        memcpy(target, &(bytes[]){x}, count);
#endif
}

/* The same, where `count` is at most so many `quarters` of the vector, a constant. */
INLINE void bytes_store_few(uint8_t *target, bytes x, int quarters, int64_t count) {
#ifdef __AVX512BW__
    if (quarters == 1)
        _mm_mask_storeu_epi8(target, first_bits(count), _mm512_castsi512_si128((Register)x));
    else if (quarters == 2)
        _mm256_mask_storeu_epi8(target, first_bits(count), _mm512_castsi512_si256((Register)x));
#else
    if (__builtin_expect(count == quarters * LANES, 1))
        memcpy(target, &x, quarters * LANES);
#endif
    else
        bytes_store_upto(target, x, count);
}

/* LANES bytes, each in a lane of its own. */
INLINE ivec widen_bytes(const uint8_t *source) {
#ifdef __AVX512BW__
    return (ivec)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)source));
#elif defined(ISA_AVX2)
    return (ivec)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)source));
#else
    typedef uint8_t few __attribute__((vector_size(LANES)));
    few x;
    memcpy(&x, source, LANES);
    return __builtin_convertvector(x, ivec);
#endif
}

INLINE ivec widen_bytes_upto(const uint8_t *source, int64_t count) {
#ifdef __AVX512BW__
    if (__builtin_constant_p(count) && count >= LANES)
        return widen_bytes(source);
    return (ivec)_mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8(first_bits(count), source));
#else
    if (__builtin_expect(count >= LANES, 1))
        return widen_bytes(source);
    bytes part = bytes_load_upto(source, count);
    return widen_bytes((const uint8_t *)&part);
#endif
}

INLINE bytes bytes_max(bytes a, bytes b) {
#ifdef X86
    return (bytes)X86(max_epu8)((Register)a, (Register)b);
#elif defined(ARM)
    return (bytes)vmaxq_u8((uint8x16_t)a, (uint8x16_t)b);
#else
    return (a & (bytes)(a > b)) | (b & (bytes)(a <= b));
#endif
}

INLINE bytes bytes_min(bytes a, bytes b) {
#ifdef X86
    return (bytes)X86(min_epu8)((Register)a, (Register)b);
#elif defined(ARM)
    return (bytes)vminq_u8((uint8x16_t)a, (uint8x16_t)b);
#else
    return ~bytes_max(~a, ~b);
#endif
}

INLINE bool any_negative(ivec x) {
#ifdef __AVX512BW__
    return _mm512_movepi32_mask((Register)x);
#elif defined(X86)
    return X86(movemask_ps)((vec)x);
#elif defined(ARM)
    return vminvq_s32((int32x4_t)x) < 0;
#else
    int32_t any = 0;
    EACH (lane, LANES)
        any |= x[lane];
    return any < 0;
#endif
}

/* `vec_round`, for numbers below 2^22. */
INLINE vec round_small(vec x) {
#ifdef __AVX512BW__
    return _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#else
    return x + ROUNDER - ROUNDER;
#endif
}

/* For numbers that are not NaN, these two are one instruction. */
INLINE vec lesser(vec a, vec b) {
#ifdef X86
    return X86(min_ps)(a, b);
#elif defined(ARM)
    return vminq_f32(a, b);
#else
    return vec_at_most(a, b);
#endif
}

INLINE vec greater(vec a, vec b) {
#ifdef X86
    return X86(max_ps)(a, b);
#elif defined(ARM)
    return vmaxq_f32(a, b);
#else
    return vec_at_least(a, b);
#endif
}

/* Hides where a vector came from, so that a product is rounded before anything is added to it. */
INLINE vec rounded_now(vec x) {
#ifdef X86
    __asm__("" : "+v"(x));
#elif defined(ARM)
    __asm__("" : "+w"(x));
#else
    __asm__("" : "+m"(x));
#endif
    return x;
}

/* Rounds `count` vectors of numbers below 2^31 to the nearest or even integers, adds `zero`, and
 * saturates. The vectors are woven; the bytes of those that are missing mean nothing. */
INLINE bytes round_to_bytes(const vec *x, int count, shorts zero) {
#ifdef X86
    Register whole[4], halves[2];
    EACH (v, 4)
        whole[v] = X86(cvtps_epi32)(x[v % count]);
    EACH (i, 2)
        halves[i] =
            X86(adds_epi16)(X86(packs_epi32)(whole[2 * i], whole[2 * i + 1]), (Register)zero);
    return (bytes)X86(packus_epi16)(halves[0], halves[1]);
#elif defined(ARM)
    int16x8_t halves[2];
    EACH (i, 2)
        halves[i] = vqaddq_s16(vqmovn_high_s32(vqmovn_s32(vcvtnq_s32_f32(x[2 * i % count])),
                                               vcvtnq_s32_f32(x[(2 * i + 1) % count])),
                               (int16x8_t)zero);
    return (bytes)vqmovun_high_s16(vqmovun_s16(halves[0]), halves[1]);
#else
    bytes result = {0};
    for (int v = 0; v < count; v++) {
        vec steps = vec_clamp(vec_round(x[v]) + (float)zero[0], 0, UINT8_MAX);
        for (int lane = 0; lane < LANES; lane++)
            result[woven_channel(v, lane)] = (uint8_t)steps[lane];
    }
    return result;
#endif
}

INLINE ivec pick_words(ivec x, ivec from) {
    return (ivec)vec_permute((vec)x, from);
}

/* Puts in order the bytes that came from vectors which were consecutive, and not woven, starting
 * with those of vector number `first`. */
INLINE bytes unweave(bytes x, int first) {
    const ivec lane = vec_lane_numbers();
    return (bytes)pick_words((ivec)x, lane % (LANES / 4) * 4 + (lane / (LANES / 4) + first) % 4);
}

/* Four woven vectors, each lane of which holds one channel's byte from each of four rows. */
INLINE void weave_rows(const bytes rows[4], ivec words[4]) {
#ifdef X86
    Register pairs[4];
    EACH (i, 2) {
        pairs[i] = X86(unpacklo_epi8)((Register)rows[2 * i], (Register)rows[2 * i + 1]);
        pairs[2 + i] = X86(unpackhi_epi8)((Register)rows[2 * i], (Register)rows[2 * i + 1]);
    }
    EACH (i, 2) {
        words[2 * i] = (ivec)X86(unpacklo_epi16)(pairs[2 * i], pairs[2 * i + 1]);
        words[2 * i + 1] = (ivec)X86(unpackhi_epi16)(pairs[2 * i], pairs[2 * i + 1]);
    }
#elif defined(ARM)
    uint16x8_t pairs[4];
    EACH (i, 2) {
        pairs[i] = (uint16x8_t)vzip1q_u8((uint8x16_t)rows[2 * i], (uint8x16_t)rows[2 * i + 1]);
        pairs[2 + i] = (uint16x8_t)vzip2q_u8((uint8x16_t)rows[2 * i], (uint8x16_t)rows[2 * i + 1]);
    }
    EACH (i, 2) {
        words[2 * i] = (ivec)vzip1q_u16(pairs[2 * i], pairs[2 * i + 1]);
        words[2 * i + 1] = (ivec)vzip2q_u16(pairs[2 * i], pairs[2 * i + 1]);
    }
#else
    for (int v = 0; v < 4; v++)
        for (int i = 0; i < BYTE_LANES; i++)
            ((uint8_t *)&words[v])[i] = rows[i % 4][woven_channel(v, i / 4)];
#endif
}

/* A ByteCode in every lane. The bounds are in steps from the zero point. */
typedef struct Coder {
    vec low, high;
    shorts zero;
    bytes least, most, flip;
} Coder;

INLINE Coder coder_of(const ByteCode *code) {
    return (Coder){vec_splat((float)(code->low - code->zero)),
                   vec_splat((float)(code->high - code->zero)),
                   (int16_t)code->zero + (shorts){0},
                   bytes_splat(code->low),
                   bytes_splat(code->high),
                   bytes_splat(code->flip)};
}

/* From `count` woven vectors of steps from the zero point. The fusions make sure that they are
 * below 2^31. */
INLINE bytes encode(const Coder *coder, const vec *steps, int count) {
    bytes rounded = round_to_bytes(steps, count, coder->zero);
    return bytes_min(bytes_max(rounded, coder->least), coder->most) ^ coder->flip;
}

/* Turns widened bytes into steps from the zero point, by making them the last bits of 2^23. */
typedef struct Decoder {
    ivec bits;
    vec origin;
} Decoder;

INLINE Decoder decoder_of(const ByteCode *code) {
    return (Decoder){(ivec)vec_splat(0x1p23f) | code->flip, vec_splat(0x1p23f + (float)code->zero)};
}

INLINE vec decode(const Decoder *decoder, ivec x) {
    return (vec)(x ^ decoder->bits) - decoder->origin;
}
