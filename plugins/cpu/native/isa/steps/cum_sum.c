/* CumSum. */
#include "steps/axes.h"
#include "steps/ranking.h"

STEP_PARAMS(CumSum, int64_t exclusive; int64_t reverse;);

/* Neighbouring lines are summed together, so that memory is read in order. */
enum { LINES_AT_ONCE = 64 };

#define DEFINE_RUNNING_SUM(name, Element, Total)                                                   \
    static void name(const CumSum *params, const Element *x, Element *out, Around whole,           \
                     int64_t first, int64_t lines) {                                               \
        Total totals[LINES_AT_ONCE];                                                               \
        memset(totals, 0, (size_t)lines * sizeof(Total));                                          \
        for (int64_t i = 0; i < whole.length; i++) {                                               \
            int64_t at = first + (params->reverse ? whole.length - 1 - i : i) * whole.inner;       \
            for (int64_t line = 0; line < lines; line++) {                                         \
                Total before = totals[line];                                                       \
                totals[line] += x[at + line];                                                      \
                out[at + line] = (Element)(params->exclusive ? before : totals[line]);             \
            }                                                                                      \
        }                                                                                          \
    }

DEFINE_RUNNING_SUM(running_floats, float, double)
DEFINE_RUNNING_SUM(running_words, int32_t, int64_t)
DEFINE_RUNNING_SUM(running_longs, int64_t, int64_t)

static OrtbStatus run_cum_sum(Step *step, const CumSum *params) {
    const OrtbValue *x = step->in[0];
    int64_t wanted;
    int axis;
    TRY(check_ordered(step, x->dtype));
    TRY(read_scalar(step, step->in[1], "axis", &wanted));
    TRY(step_axis(step, wanted, x->rank, &axis));
    TRY(step_output_over(step, 0, 0, x->dtype, x->rank, x->shape));
    void *out = step->out[0]->data;
    Around whole = around_axis(x, axis);
    for (int64_t block = 0; block < x->count; block += whole.length * whole.inner) {
        for (int64_t line = 0; line < whole.inner; line += LINES_AT_ONCE) {
            int64_t lines = min_i64(LINES_AT_ONCE, whole.inner - line);
            if (x->dtype == ORTB_FLOAT32)
                running_floats(params, x->data, out, whole, block + line, lines);
            else if (x->dtype == ORTB_INT32)
                running_words(params, x->data, out, whole, block + line, lines);
            else
                running_longs(params, x->data, out, whole, block + line, lines);
        }
    }
    return ORTB_OK;
}
DEFINE_STEP(cum_sum, "ti", CumSum, run_cum_sum);
