// The element-wise functions that are more than one expression, in forms that hold in their tails.
#pragma once
#include "common.cuh"

template <class Real> __device__ Real sigmoid(Real x) {
    Real small = exp(-fabs(x));
    return (x < 0 ? small : 1) / (1 + small);
}

template <class Real> __device__ Real softplus(Real x) {
    return larger(x, Real(0)) + log1p(exp(-fabs(x)));
}

template <class Real> __device__ Real hard_sigmoid(Real x, Real alpha, Real beta) {
    return smaller(larger(alpha * x + beta, Real(0)), Real(1));
}

template <class Number> __device__ Number identity(Number x) {
    return x;
}

template <class Number> __device__ Number relu(Number x) {
    return larger(x, Number(0));
}

template <class Real> __device__ Real gelu(Real x) {
    return Real(0.5) * x * erfc(x * Real(-0.70710678118654752440));
}

// (1 + tanh(u)) / 2 is sigmoid(2u).
template <class Real> __device__ Real gelu_tanh(Real x) {
    return x * sigmoid(Real(1.59576912160573071176) * x * (1 + Real(0.044715) * x * x));
}

template <class Real> __device__ Real power(Real x, Real y) {
    return y == 2 ? x * x : pow(x, y);
}

// Wraps around. A negative power is a fraction, unless the base is 1 or -1.
__device__ inline int64 integer_power(int64 base, int64 exponent) {
    if (exponent < 0 && base != 1 && base != -1)
        return 0;
    uint64 result = 1, square = base;
    for (uint64 rest = exponent < 0 ? exponent & 1 : exponent; rest; rest /= 2, square *= square)
        result *= rest % 2 ? square : 1;
    return result;
}

// Signed overflow is undefined in C++, so integers are added and multiplied without their sign.
template <class Integer> __device__ Integer negated(Integer x) {
    return 0 - (uint64)x;
}

// A division by zero is reported, and the lowest number over -1 wraps around.
template <class Integer> __device__ Integer quotient(Integer a, Integer b, int *fault, int code) {
    if (b == 0)
        return *fault = code, 0;
    return b < 0 && b == Integer(-1) ? negated(a) : Integer(a / b);
}

template <class Integer> __device__ Integer leftover(Integer a, Integer b, int *fault, int code) {
    return a - (uint64)quotient(a, b, fault, code) * b;
}

// A truncated division's remainder, as a floored division would have left it.
template <class Number> __device__ Number floored(Number remainder, Number divisor) {
    return remainder != 0 && (remainder < 0) != (divisor < 0) ? remainder + divisor : remainder;
}
