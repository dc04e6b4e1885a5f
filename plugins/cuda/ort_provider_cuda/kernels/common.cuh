// Element types, index arithmetic and reductions across threads.
//
// A module holds one kernel, named as its file is, whose only argument is a `struct Params`. The
// host reads that struct from the source to lay the argument out. No tensor has 2^31 elements, so
// every index fits an int.
#pragma once
#include "ptx.cuh"

typedef signed char int8;
typedef short int16;
typedef int int32;
typedef long long int64;
typedef unsigned char uint8;
typedef unsigned short uint16;
typedef unsigned uint32;
typedef unsigned long long uint64;

enum { WARP = 32, MAX_RANK = 8 };
#define ALL_LANES 0xFFFFFFFFu
#define INFINITE __uint_as_float(0x7F800000u)

// Any number as a float that rounds to a narrower type just as the number itself would: an inexact
// one takes whichever neighbour is odd, and so cannot be mistaken for a tie.
template <class From> __device__ float to_odd_float(From number) {
    double exact = number;
    float nearest = exact;
    unsigned bits = __float_as_uint(nearest);
    if (nearest != exact && exact == exact && bits % 2 == 0)
        bits += fabs((double)nearest) < fabs(exact) ? 1 : -1;
    return __uint_as_float(bits);
}

// These types are only stored. They turn into float for arithmetic.
#define DEFINE_NARROW_FLOAT(name, Bits, encode, decode)                                            \
    struct name {                                                                                  \
        Bits bits;                                                                                 \
        name() = default;                                                                          \
        __device__ explicit name(float value) : bits(encode(value)) {}                             \
        template <class From>                                                                      \
        __device__ explicit name(From value) : bits(encode(to_odd_float(value))) {}                \
        __device__ operator float() const { return decode(bits); }                                 \
    }
DEFINE_NARROW_FLOAT(float16, uint16, float_to_half, half_to_float);
#if __CUDA_ARCH__ >= 800
__device__ inline float bfloat16_to_float(uint16 bits) {
    return __uint_as_float((unsigned)bits << 16);
}
DEFINE_NARROW_FLOAT(bfloat16, uint16, float_to_bfloat16, bfloat16_to_float);
#endif
#if __CUDA_ARCH__ >= 890
DEFINE_NARROW_FLOAT(float8_e4m3fn, uint8, float_to_e4m3, e4m3_to_float);
DEFINE_NARROW_FLOAT(float8_e5m2, uint8, float_to_e5m2, e5m2_to_float);
#endif
typedef float float32;
typedef double float64;

// Neighbouring elements that move in one instruction.
template <class Element, int COUNT> struct alignas(sizeof(Element) * COUNT) Pack {
    Element at[COUNT];
};

template <int COUNT, class Element> __device__ Pack<Element, COUNT> load(const Element *from) {
    return *reinterpret_cast<const Pack<Element, COUNT> *>(from);
}

template <int COUNT, class Element> __device__ void store(Element *to, Pack<Element, COUNT> pack) {
    *reinterpret_cast<Pack<Element, COUNT> *>(to) = pack;
}

// Divides numbers below 2^31 with a multiplication, which is many times quicker.
struct Divisor {
    unsigned value, magic, shift;

    // Leaves the quotient in `number`, and returns the remainder.
    __device__ int split(int &number) const {
        int quotient = (__umulhi(number, magic) + number) >> shift;
        int remainder = number - quotient * value;
        number = quotient;
        return remainder;
    }
};

// Where each element of a strided tensor lies. The axis that changes fastest comes first.
struct Walk {
    int rank;
    Divisor sizes[MAX_RANK];
    int strides[MAX_RANK];

    __device__ int offset(int index) const {
        int total = 0;
#pragma unroll
        for (int axis = 0; axis < MAX_RANK; axis++) {
            if (axis + 1 >= rank)
                return total + index * strides[axis];
            total += sizes[axis].split(index) * strides[axis];
        }
        return total;
    }
};

// The element of a one-dimensional launch that this thread has, or -1 past the end.
__device__ inline int element_index(int count) {
    unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
    return index < (unsigned)count ? (int)index : -1;
}

// Unlike fmax and fmin, these keep a NaN.
template <class Number> __device__ Number larger(Number a, Number b) {
    return a > b || a != a ? a : b;
}
template <class Number> __device__ Number smaller(Number a, Number b) {
    return a < b || a != a ? a : b;
}

struct Sum {
    template <class Number> __device__ static Number of(Number a, Number b) { return a + b; }
};
struct Product {
    template <class Number> __device__ static Number of(Number a, Number b) { return a * b; }
};
struct Largest {
    template <class Number> __device__ static Number of(Number a, Number b) { return larger(a, b); }
};
struct Smallest {
    template <class Number> __device__ static Number of(Number a, Number b) {
        return smaller(a, b);
    }
};

// Combines the values of each MEMBERS neighbouring threads, and gives the result to all of them. A
// team is part of a warp, and then the whole warp must call this, or it is the whole block.
template <class Combine, int MEMBERS, class Number> __device__ Number across(Number value) {
#pragma unroll
    for (int distance = (MEMBERS < WARP ? MEMBERS : WARP) / 2; distance > 0; distance /= 2)
        value = Combine::of(value, __shfl_xor_sync(ALL_LANES, value, distance));
    if constexpr (MEMBERS > WARP) {
        __shared__ Number of_warps[MEMBERS / WARP];
        if (threadIdx.x % WARP == 0)
            of_warps[threadIdx.x / WARP] = value;
        __syncthreads();
        value = of_warps[0];
        for (int warp = 1; warp < MEMBERS / WARP; warp++)
            value = Combine::of(value, of_warps[warp]);
        __syncthreads(); // the next call writes the same array
    }
    return value;
}
