#include "isa.h"

static int32_t is_supported(Isa isa) {
#if defined(__x86_64__)
    /* Every processor with these two has F16C. */
    int avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (isa == ISA_ID_AVX2)
        return avx2;
    if (isa == ISA_ID_AVX512) {
#ifdef ISA_EMULATED
        return avx2;
#else
        return avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
               __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
#endif
    }
#elif defined(__aarch64__)
    if (isa == ISA_ID_NEON)
        return 1;
#endif
    return isa == ISA_ID_BASELINE;
}

int32_t cpu_isa_available(Isa isa) {
    return is_supported(isa) && ISA_PICK(isa, simd_is_sound)();
}
