// What NVRTC gives a kernel without being asked, for g++. It includes no system header, for speed.
#pragma once
#pragma GCC visibility push(default)
#include "stand_in.h"
#pragma GCC visibility pop

#define __device__
#define __global__
#define __launch_bounds__(threads)
// One block runs at a time. Nothing else in a module is static, so its .bss is its shared memory.
#define __shared__ static

inline void __syncthreads() {
    stand_in_barrier();
}

inline unsigned lane_id() {
    return (threadIdx.x + threadIdx.y * blockDim.x) % 32;
}

template <class Value> Value __shfl_sync(unsigned mask, Value value, unsigned lane) {
    static_assert(sizeof value >= 4, "CUDA has no shuffle of narrow types");
    if (mask != ~0u || lane >= 32)
        __builtin_trap();
    __builtin_memcpy(&value, stand_in_exchange(&value, sizeof value) + lane * STAND_IN_SLOT,
                     sizeof value);
    return value;
}

template <class Value> Value __shfl_xor_sync(unsigned mask, Value value, unsigned distance) {
    return __shfl_sync(mask, value, lane_id() ^ distance);
}

inline unsigned __umulhi(unsigned a, unsigned b) {
    return 1ull * a * b >> 32;
}
inline float __uint_as_float(unsigned bits) {
    return __builtin_bit_cast(float, bits);
}
inline unsigned __float_as_uint(float value) {
    return __builtin_bit_cast(unsigned, value);
}

#define UNARY(name)                                                                                \
    inline float name(float x) {                                                                   \
        return __builtin_##name##f(x);                                                             \
    }                                                                                              \
    inline double name(double x) {                                                                 \
        return __builtin_##name(x);                                                                \
    }
#define BINARY(name)                                                                               \
    inline float name(float x, float y) {                                                          \
        return __builtin_##name##f(x, y);                                                          \
    }                                                                                              \
    inline double name(double x, double y) {                                                       \
        return __builtin_##name(x, y);                                                             \
    }
// clang-format off
UNARY(acos) UNARY(acosh) UNARY(asin) UNARY(asinh) UNARY(atan) UNARY(atanh) UNARY(ceil) UNARY(cos)
UNARY(cosh) UNARY(erf) UNARY(erfc) UNARY(exp) UNARY(expm1) UNARY(fabs) UNARY(floor) UNARY(log)
UNARY(log1p) UNARY(rint) UNARY(sin) UNARY(sinh) UNARY(sqrt) UNARY(tan) UNARY(tanh)
BINARY(fmod) BINARY(pow)

extern "C" __attribute__((visibility("hidden"))) char __bss_start[], _end[];
// clang-format on

#define STAND_IN_EXPORT(name, threads)                                                             \
    static void stand_in_run(const void *params) {                                                 \
        name(*static_cast<const Params *>(params));                                                \
    }                                                                                              \
    extern "C" __attribute__((visibility("default"))) const StandInKernel stand_in_kernel = {      \
        #name, stand_in_run, sizeof(Params), threads, __CUDA_ARCH__ / 10, __bss_start, _end};
