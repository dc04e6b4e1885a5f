/* Choosing an instruction set at run time.
 *
 * Each .c file under isa/ is compiled once for each instruction set, and gives what it exports a
 * name of its own through ISA_NAME. For a function, or a table of functions:
 *
 *     typedef void ScaleFunction(float *x, int64_t count);        in a header
 *     ISA_DECLARE(ScaleFunction, scale);
 *     void ISA_NAME(scale)(float *x, int64_t count) { ... }       under isa/
 *     ISA_PICK(isa, scale)(x, count);                             anywhere
 */
#ifndef ISA_H
#define ISA_H

#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

/* Within an architecture, a later one is better. */
typedef int32_t Isa;
enum { ISA_ID_BASELINE, ISA_ID_AVX2, ISA_ID_AVX512, ISA_ID_NEON, ISA_ID_COUNT };

#if defined(__x86_64__)
#define ISA_DECLARE(type, name) extern type name##_baseline, name##_avx2, name##_avx512
#define ISA_PICK(isa, name)                                                                        \
    ((isa) == ISA_ID_AVX512 ? &name##_avx512                                                       \
     : (isa) == ISA_ID_AVX2 ? &name##_avx2                                                         \
                            : &name##_baseline)
#elif defined(__aarch64__)
#define ISA_DECLARE(type, name) extern type name##_baseline, name##_neon
#define ISA_PICK(isa, name) ((isa) == ISA_ID_NEON ? &name##_neon : &name##_baseline)
#else
#define ISA_DECLARE(type, name) extern type name##_baseline
#define ISA_PICK(isa, name) ((void)(isa), &name##_baseline)
#endif

#if defined(ISA_AVX512)
#define ISA_NAME(name) name##_avx512
#elif defined(ISA_AVX2)
#define ISA_NAME(name) name##_avx2
#elif defined(ISA_NEON)
#define ISA_NAME(name) name##_neon
#elif defined(ISA_BASELINE)
#define ISA_NAME(name) name##_baseline
#endif

typedef int32_t SelfCheck(void);
ISA_DECLARE(SelfCheck, simd_is_sound);

/* Whether the library has this instruction set, the processor and the kernel allow it, and it
 * passes its self-check. */
EXPORT int32_t cpu_isa_available(Isa isa);

#endif
