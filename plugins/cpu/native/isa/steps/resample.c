#include "isa/simd.h"
#include "steps/resize.h"

INLINE void blend(const Resampling *job, int64_t taps, int64_t begin, int64_t end) {
    int64_t inner = job->whole.inner, position = begin % job->length;
    const float *x = job->x + begin / job->length * job->whole.length * inner;
    for (int64_t item = begin; item < end; item++) {
        const int64_t *places = job->places + position * taps;
        const float *weights = job->weights + position * taps;
        if (inner == 1) {
            float sum = x[places[0]] * weights[0];
            for (int64_t tap = 1; tap < taps; tap++)
                sum += x[places[tap]] * weights[tap];
            job->out[item] = sum;
        }
        for (int64_t i = 0; inner > 1 && i < inner; i += LANES) {
            vec sum = vec_load_upto(x + places[0] * inner + i, inner - i) * weights[0];
            for (int64_t tap = 1; tap < taps; tap++)
                sum += vec_load_upto(x + places[tap] * inner + i, inner - i) * weights[tap];
            vec_store_upto(job->out + item * inner + i, sum, inner - i);
        }
        if (++position == job->length)
            position = 0, x += job->whole.length * inner;
    }
}

void ISA_NAME(resample)(void *resampling, int64_t begin, int64_t end, int32_t worker) {
    (void)worker;
    const Resampling job = *(Resampling *)resampling;
    if (job.taps == 2)
        blend(&job, 2, begin, end);
    else
        blend(&job, job.taps, begin, end);
}
