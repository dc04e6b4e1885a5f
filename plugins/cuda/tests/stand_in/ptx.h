// The instructions of kernels/ptx.cuh, as the PTX manual describes them.
#pragma once

// Formats with a sign, an exponent biased by half its range, and subnormal numbers.
template <int EXPONENT, int MANTISSA> struct Format {
    enum { BIAS = (1 << (EXPONENT - 1)) - 1, SIGN = 1 << (EXPONENT + MANTISSA) };
    enum { TOP = SIGN - (1 << MANTISSA), NOT_A_NUMBER = SIGN - 1 };

    static float decode(unsigned bits, bool has_infinity = true) {
        unsigned size = bits & (SIGN - 1);
        float value =
            __uint_as_float(size << (23 - MANTISSA)) * __uint_as_float((254 - BIAS) << 23);
        if (has_infinity ? size >= TOP : size == NOT_A_NUMBER)
            value = size == TOP ? __builtin_inff() : __builtin_nanf("");
        return bits & SIGN ? -value : value;
    }

    // To nearest, ties to even. Anything larger gets the code `largest`.
    static unsigned encode(float value, unsigned largest = TOP) {
        if (value != value)
            return NOT_A_NUMBER;
        unsigned bits = __float_as_uint(value);
        int exponent = int(bits >> 23 & 0xFF) - 127;
        exponent = exponent < 1 - BIAS ? 1 - BIAS : exponent;
        double units = __builtin_rint(__builtin_ldexp(fabs(double(value)), MANTISSA - exponent));
        double code = units + ((exponent + BIAS - 1) << MANTISSA);
        return (bits >> 31 ? SIGN : 0) | (code > largest ? largest : unsigned(code));
    }
};

inline float half_to_float(unsigned short bits) {
    return Format<5, 10>::decode(bits);
}
inline unsigned short float_to_half(float value) {
    return Format<5, 10>::encode(value);
}

#if __CUDA_ARCH__ >= 800
inline unsigned short float_to_bfloat16(float value) {
    return Format<8, 7>::encode(value);
}

// To nearest, ties away from zero.
inline unsigned float_to_tf32(float value) {
    return value != value ? 0x7FFFE000 : (__float_as_uint(value) + 0x1000) & 0xFFFFE000;
}

// `element(word, i)` is the i-th number in a word.
template <int PER_WORD, class Element>
void mma(float (&sums)[4], const unsigned (&a)[4], const unsigned (&b)[2], Element element) {
    struct alignas(STAND_IN_SLOT) Fragments {
        unsigned a[4], b[2];
    } mine = {{a[0], a[1], a[2], a[3]}, {b[0], b[1]}};
    auto *lanes = reinterpret_cast<const Fragments *>(stand_in_exchange(&mine, sizeof mine));
    int g = lane_id() / 4, t = lane_id() % 4;
    for (int word = 0; word < 8; word++)
        for (int i = 0; i < PER_WORD; i++) {
            const unsigned *rows = lanes[4 * g + word % 4].a + word / 4 * 2;
            float upper = element(rows[0], i), lower = element(rows[1], i);
            for (int column = 0; column < 2; column++) {
                float weight = element(lanes[4 * (2 * t + column) + word % 4].b[word / 4], i);
                sums[column] += upper * weight;
                sums[2 + column] += lower * weight;
            }
        }
}

inline void mma_half(float (&sums)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
    mma<2>(sums, a, b, [](unsigned word, int i) { return half_to_float(word >> 16 * i); });
}
inline void mma_bfloat16(float (&sums)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
    mma<2>(sums, a, b, [](unsigned word, int i) { return __uint_as_float(word >> 16 * i << 16); });
}
inline void mma_tf32(float (&sums)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
    mma<1>(sums, a, b, [](unsigned word, int) { return __uint_as_float(word & 0xFFFFE000); });
}
#endif

#if __CUDA_ARCH__ >= 890
inline unsigned char float_to_e4m3(float value) {
    return Format<4, 3>::encode(value, 0x7E);
}
inline unsigned char float_to_e5m2(float value) {
    return Format<5, 2>::encode(value, 0x7B);
}
inline float e4m3_to_float(unsigned char bits) {
    return Format<4, 3>::decode(bits, false);
}
inline float e5m2_to_float(unsigned char bits) {
    return Format<5, 2>::decode(bits);
}
#endif
