/* Operators that go along one axis in order: ArgMax, ArgMin, TopK and CumSum. */
#include "isa/simd.h"
#include "steps/axes.h"
#include "steps/ranking.h"

INLINE int64_t key_at(const void *data, OrtbDtype dtype, int64_t index) {
    if (dtype == ORTB_INT64)
        return ((const int64_t *)data)[index];
    int32_t bits = ((const int32_t *)data)[index];
    return dtype == ORTB_INT32 ? bits : float_key(bits);
}

static OrtbStatus check_ordered(Step *step, OrtbDtype dtype) {
    REQUIRE(dtype == ORTB_FLOAT32 || dtype == ORTB_INT32 || dtype == ORTB_INT64,
            "the input has ONNX element type %d, which the model does not declare", dtype);
    return ORTB_OK;
}

STEP_PARAMS(Search, int64_t axis; int64_t smallest; int64_t keep_dims; int64_t last;);

typedef struct SearchJob {
    const Search *params;
    const OrtbValue *x;
    OrtbValue *const *out;
    Around whole;
    int64_t k;
    Ranked *heaps; /* `k` for each worker */
} SearchJob;

static inline int64_t line_start(Around whole, int64_t line, int64_t length) {
    return line / whole.inner * length * whole.inner + line % whole.inner;
}

enum { STRETCH = 64 }; /* elements that are searched as vectors, to see if any matters */

/* Whether a stretch of a line of floats has nothing above `key`, in the order that `flip` gives. */
INLINE bool can_skip(const SearchJob *job, int64_t at, int64_t left, int32_t flip, int64_t key) {
    if (job->x->dtype != ORTB_FLOAT32 || job->whole.inner > 1 || left < STRETCH)
        return false;
    int32_t matters = 0, limit = (int32_t)max_i64(min_i64(key, INT32_MAX), INT32_MIN);
    for (int i = 0; i < STRETCH; i++) {
        int32_t own = float_key(((const int32_t *)job->x->data)[at + i]);
        matters |= ((own ^ flip) > limit) | (own == INT32_MAX);
    }
    return !matters;
}

static int64_t best_of_line(const SearchJob *job, int64_t first) {
    int32_t flip = job->params->smallest ? -1 : 0;
    int64_t best = INT64_MIN, found = 0, length = job->whole.length;
    OrtbDtype dtype = job->x->dtype;
    bool last = job->params->last;
    for (int64_t start = 0; start < length; start += STRETCH) {
        if (start > 0 && can_skip(job, first + start, length - start, flip, best - last))
            continue;
        for (int64_t index = start; index < min_i64(start + STRETCH, length); index++) {
            int64_t key = key_at(job->x->data, dtype, first + index * job->whole.inner);
            /* As in NumPy, a NaN wins the search for the smallest too. */
            key = dtype == ORTB_FLOAT32 && key == INT32_MAX ? key : key ^ flip;
            bool wins = last ? key >= best : key > best;
            best = wins ? key : best, found = wins ? index : found;
        }
    }
    return found;
}

/* STRETCH neighbouring lines of floats at once, as for the classes of an image's pixels. */
static void best_of_neighbours(const SearchJob *job, int64_t first, int64_t *out) {
    int32_t flip = job->params->smallest ? -1 : 0, last = job->params->last != 0;
    int32_t best[STRETCH], found[STRETCH];
    for (int i = 0; i < STRETCH; i++)
        best[i] = INT32_MIN, found[i] = 0;
    for (int32_t index = 0; index < job->whole.length; index++) {
        const int32_t *row = (const int32_t *)job->x->data + first + index * job->whole.inner;
        for (int i = 0; i < STRETCH; i++) {
            int32_t key = float_key(row[i]);
            key = key == INT32_MAX ? key : key ^ flip;
            bool wins = (key > best[i]) | (last & (key == best[i]));
            best[i] = wins ? key : best[i], found[i] = wins ? index : found[i];
        }
    }
    for (int i = 0; i < STRETCH; i++)
        out[i] = found[i];
}

static void search_lines(void *context, int64_t begin, int64_t end, int32_t worker) {
    (void)worker;
    const SearchJob *job = context;
    Around whole = job->whole;
    int64_t *out = job->out[0]->data;
    bool has_lanes = job->x->dtype == ORTB_FLOAT32 && whole.length < INT32_MAX;
    for (int64_t line = begin; line < end;) {
        int64_t first = line_start(whole, line, whole.length);
        if (has_lanes && min_i64(whole.inner - line % whole.inner, end - line) >= STRETCH) {
            best_of_neighbours(job, first, out + line);
            line += STRETCH;
        } else {
            out[line++] = best_of_line(job, first);
        }
    }
}

static OrtbStatus run_arg_best(Step *step, const Search *params) {
    const OrtbValue *x = step->in[0];
    int axis, rank = 0;
    TRY(check_ordered(step, x->dtype));
    TRY(step_axis(step, params->axis, x->rank, &axis));
    REQUIRE(x->shape[axis] > 0, "axis %d of shape %s is empty", axis, SHAPE(x));
    int64_t shape[ORTB_MAX_RANK];
    for (int index = 0; index < x->rank; index++)
        if (index != axis || params->keep_dims)
            shape[rank++] = index == axis ? 1 : x->shape[index];
    TRY(step_output(step, 0, ORTB_INT64, rank, shape));
    SearchJob job = {params, x, step->out, around_axis(x, axis), 0, NULL};
    step_parallel(step, search_lines, &job, step->out[0]->count, 2 * job.whole.length);
    return ORTB_OK;
}
DEFINE_STEP(arg_best, "t", Search, run_arg_best);

static void rank_lines(void *context, int64_t begin, int64_t end, int32_t worker) {
    const SearchJob *job = context;
    const OrtbValue *x = job->x;
    int64_t k = job->k, inner = job->whole.inner, size = element_size(x->dtype);
    int32_t flip = job->params->smallest ? -1 : 0;
    Ranked *heap = job->heaps + worker * k;
    for (int64_t line = begin; line < end; line++) {
        int64_t first = line_start(job->whole, line, job->whole.length);
        for (int64_t i = k - 1; i >= 0; i--)
            sift_down(heap, k, i, (Ranked){key_at(x->data, x->dtype, first + i * inner) ^ flip, i});
        for (int64_t i = k; i < job->whole.length; i++) {
            if (i % STRETCH == 0 &&
                can_skip(job, first + i, job->whole.length - i, flip, heap[0].key)) {
                i += STRETCH - 1;
                continue;
            }
            int64_t key = key_at(x->data, x->dtype, first + i * inner) ^ flip;
            if (key > heap[0].key)
                sift_down(heap, k, 0, (Ranked){key, i});
        }
        for (int64_t left = k - 1; left >= 0; left--) {
            int64_t at = line_start(job->whole, line, k) + left * inner;
            memcpy((char *)job->out[0]->data + at * size,
                   (const char *)x->data + (first + heap[0].index * inner) * size, (size_t)size);
            ((int64_t *)job->out[1]->data)[at] = heap[0].index;
            sift_down(heap, left, 0, heap[left]);
        }
    }
}

static OrtbStatus run_top_k(Step *step, const Search *params) {
    const OrtbValue *x = step->in[0];
    int axis;
    TRY(check_ordered(step, x->dtype));
    TRY(step_axis(step, params->axis, x->rank, &axis));
    SearchJob job = {params, x, step->out, around_axis(x, axis), 0, NULL};
    TRY(read_scalar(step, step->in[1], "K", &job.k));
    REQUIRE(job.k >= 0 && job.k <= job.whole.length, "K is %ld, but axis %d has %ld elements",
            job.k, axis, job.whole.length);
    int64_t shape[ORTB_MAX_RANK];
    copy_shape(shape, x);
    shape[axis] = job.k;
    TRY(step_output(step, 0, x->dtype, x->rank, shape));
    TRY(step_output(step, 1, ORTB_INT64, x->rank, shape));
    if (step->out[0]->count == 0)
        return ORTB_OK;
    TRY(step_scratch(step, job.k, step->threads * (int64_t)sizeof(Ranked), &job.heaps));
    step_parallel(step, rank_lines, &job, job.whole.outer * job.whole.inner, 4 * job.whole.length);
    return ORTB_OK;
}
DEFINE_STEP(top_k, "ti", Search, run_top_k);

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
