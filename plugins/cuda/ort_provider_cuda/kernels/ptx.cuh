// Every line of inline PTX. With these, no kernel needs a header of the CUDA toolkit.
#pragma once

__device__ inline float half_to_float(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

__device__ inline unsigned short float_to_half(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

#if __CUDA_ARCH__ >= 800
__device__ inline unsigned short float_to_bfloat16(float value) {
    unsigned short bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

__device__ inline unsigned float_to_tf32(float value) {
    unsigned bits;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
    return bits;
}

// sums += a @ b, by a whole warp. a is 16 rows of 8 words, and b is 8 columns of 8 words; a word
// holds two 16-bit numbers or one tf32. With g = lane / 4 and t = lane % 4, a lane holds
//   a:    word t of rows g and g + 8, then word t + 4 of the same rows
//   b:    words t and t + 4 of column g
//   sums: columns 2t and 2t + 1 of row g, then of row g + 8
#define DEFINE_MMA(name, shape, type)                                                              \
    __device__ inline void name(float (&sums)[4], const unsigned (&a)[4],                          \
                                const unsigned (&b)[2]) {                                          \
        asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 "               \
                     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"             \
                     : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                  \
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));          \
    }
DEFINE_MMA(mma_half, "m16n8k16", "f16")
DEFINE_MMA(mma_bfloat16, "m16n8k16", "bf16")
DEFINE_MMA(mma_tf32, "m16n8k8", "tf32")
#endif

#if __CUDA_ARCH__ >= 890
// The instructions convert pairs, whose lower member comes from the last operand.
#define DEFINE_FLOAT8(type)                                                                        \
    __device__ inline unsigned char float_to_##type(float value) {                                 \
        unsigned short pair;                                                                       \
        asm("cvt.rn.satfinite." #type "x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(value));             \
        return (unsigned char)pair;                                                                \
    }                                                                                              \
    __device__ inline float type##_to_float(unsigned char bits) {                                  \
        unsigned pair;                                                                             \
        asm("cvt.rn.f16x2." #type "x2 %0, %1;" : "=r"(pair) : "h"((unsigned short)bits));          \
        return half_to_float((unsigned short)pair);                                                \
    }
DEFINE_FLOAT8(e4m3)
DEFINE_FLOAT8(e5m2)
#endif
