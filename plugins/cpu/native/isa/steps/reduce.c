/* Reductions. Sums and products of floats are totalled in float64, so that they do not drift. */
#include "isa/simd.h"
#include "steps/axes.h"
#include "steps/copy.h"

#include <math.h>

/* Numbered as in lowerings/reductions.py. */
enum { SUM, MEAN, LOG_SUM, L1, SUM_SQUARE, L2, MAX, MIN, PROD };

enum {
    CHAINS = 4,     /* independent vectors, which hide the latency of an addition */
    SHORT_SUM = 16, /* terms that a float32 lane adds up before it joins the float64 total */
    COLUMNS = CHAINS * LANES
};

STEP_PARAMS(Reduce, int64_t kind; int64_t keep_dims; int64_t empty_means_none;);

typedef struct ReduceJob {
    const void *x;
    OrtbValue *out;
    Around whole;
    int kind;
} ReduceJob;

static double start_of(int kind) {
    return kind == MAX ? -INFINITY : kind == MIN ? INFINITY : kind == PROD;
}

INLINE double take(int kind, double total, double x) {
    switch (kind) {
    case L1:
        return total + fabs(x);
    case SUM_SQUARE:
    case L2:
        return total + x * x;
    case MAX:
        return x > total || x != x ? x : total;
    case MIN:
        return x < total || x != x ? x : total;
    case PROD:
        return total * x;
    }
    return total + x;
}

INLINE vec take_vector(int kind, vec total, vec x) {
    return kind == MAX          ? vec_max(total, x)
           : kind == MIN        ? vec_min(total, x)
           : kind == L1         ? total + vec_abs(x)
           : kind == SUM_SQUARE ? total + x * x
                                : total + x;
}

static float finish(int kind, double total, int64_t length) {
    return (float)(kind == MEAN      ? total / (double)length
                   : kind == LOG_SUM ? log(total)
                   : kind == L2      ? sqrt(total)
                                     : total);
}

/* Takes `rows` rows, `stride` apart, of `vectors` vectors each into `totals`. */
INLINE void take_rows(int kind, int vectors, double *totals, const float *x, int64_t rows,
                      int64_t stride) {
    for (int64_t row = 0; row < rows;) {
        float parts[COLUMNS];
        vec partial[CHAINS];
        UNROLL for (int i = 0; i < vectors; i++) partial[i] = vec_splat((float)start_of(kind));
        for (int64_t stop = min_i64(row + SHORT_SUM, rows); row < stop; row++)
            UNROLL for (int i = 0; i < vectors; i++) partial[i] =
                take_vector(kind, partial[i], vec_load(x + row * stride + i * LANES));
        UNROLL for (int i = 0; i < vectors; i++) vec_store(parts + i * LANES, partial[i]);
        for (int i = 0; i < vectors * LANES; i++)
            totals[i] = take(kind == MAX || kind == MIN ? kind : SUM, totals[i], parts[i]);
    }
}

INLINE void take_vectors(int kind, double *totals, const float *x, int64_t rows, int64_t stride,
                         int64_t columns) {
    if (columns == COLUMNS)
        take_rows(kind, CHAINS, totals, x, rows, stride);
    else
        for (int64_t first = 0; first < columns; first += LANES)
            take_rows(kind, 1, totals + first, x + first, rows, stride);
}

/* Reduces whole vectors of columns, at most COLUMNS. Returns false if the kind has no such path. */
static bool reduce_vectors(int kind, double *totals, const float *x, int64_t rows, int64_t stride,
                           int64_t columns) {
    for (int64_t i = 0; i < columns; i++)
        totals[i] = start_of(kind);
    if (kind == MAX)
        take_vectors(MAX, totals, x, rows, stride, columns);
    else if (kind == MIN)
        take_vectors(MIN, totals, x, rows, stride, columns);
    else if (kind == L1)
        take_vectors(L1, totals, x, rows, stride, columns);
    else if (kind == SUM_SQUARE || kind == L2)
        take_vectors(SUM_SQUARE, totals, x, rows, stride, columns);
    else if (kind != PROD)
        take_vectors(SUM, totals, x, rows, stride, columns);
    return kind != PROD;
}

/* Whether the float32 partial sums may have overflowed, or their squares underflowed. */
static bool is_doubtful(int kind, double total) {
    return kind < MAX && (!isfinite(total) || (kind == L2 && total < 0x1p-90));
}

static double reduce_singly(int kind, double total, const float *x, int64_t count, int64_t stride) {
    for (int64_t i = 0; i < count; i++)
        total = take(kind, total, x[i * stride]);
    return total;
}

static double reduce_row(int kind, const float *x, int64_t length) {
    double totals[COLUMNS], total = start_of(kind);
    int64_t width = length >= 8 * COLUMNS ? COLUMNS : LANES, done = length / width * width;
    if (done == 0 || !reduce_vectors(kind, totals, x, length / width, width, width))
        return reduce_singly(kind, total, x, length, 1);
    for (int64_t i = 0; i < width; i++)
        total = kind < MAX ? total + totals[i] : take(kind, total, totals[i]);
    total = reduce_singly(kind, total, x + done, length - done, 1);
    return is_doubtful(kind, total) ? reduce_singly(kind, 0, x, length, 1) : total;
}

static void reduce_floats(void *context, int64_t begin, int64_t end, int32_t worker) {
    (void)worker;
    const ReduceJob *job = context;
    int kind = job->kind;
    int64_t length = job->whole.length, inner = job->whole.inner, groups = ceil_div(inner, COLUMNS);
    float *out = job->out->data;
    for (int64_t item = begin; inner == 1 && item < end; item++)
        out[item] =
            finish(kind, reduce_row(kind, (const float *)job->x + item * length, length), length);
    for (int64_t item = begin; inner > 1 && item < end; item++) {
        int64_t outer = item / groups, first = item % groups * COLUMNS;
        int64_t columns = min_i64(COLUMNS, inner - first), done = columns / LANES * LANES;
        const float *x = (const float *)job->x + outer * length * inner + first;
        double totals[COLUMNS];
        if (!reduce_vectors(kind, totals, x, length, inner, done))
            done = 0;
        for (int64_t i = 0; i < columns; i++) {
            if (i >= done || is_doubtful(kind, totals[i]))
                totals[i] = reduce_singly(kind, start_of(kind), x + i, length, inner);
            out[outer * inner + first + i] = finish(kind, totals[i], length);
        }
    }
}

/* Integers take only SUM, MAX, MIN and PROD. */
static void reduce_integers(void *context, int64_t begin, int64_t end, int32_t worker) {
    (void)worker;
    const ReduceJob *job = context;
    int kind = job->kind;
    bool wide = job->out->dtype == ORTB_INT64;
    int64_t length = job->whole.length, inner = job->whole.inner;
    int64_t highest = wide ? INT64_MAX : INT32_MAX;
    for (int64_t item = begin; item < end; item++) {
        int64_t total = kind == MAX ? -highest - 1 : kind == MIN ? highest : kind == PROD;
        int64_t at = item / inner * length * inner + item % inner;
        for (int64_t i = 0; i < length; i++, at += inner) {
            int64_t x = wide ? ((const int64_t *)job->x)[at] : ((const int32_t *)job->x)[at];
            total = kind == MAX    ? max_i64(total, x)
                    : kind == MIN  ? min_i64(total, x)
                    : kind == PROD ? total * x
                                   : total + x;
        }
        if (wide)
            ((int64_t *)job->out->data)[item] = total;
        else
            ((int32_t *)job->out->data)[item] = (int32_t)total;
    }
}

/* Sees the input as outer, reduced and inner axes, gathering the reduced ones if they lie apart. */
static OrtbStatus arrange(Step *step, const OrtbValue *x, uint32_t mask, ReduceJob *job) {
    job->x = x->data;
    job->whole = (Around){1, 1, 1};
    bool apart = false;
    for (int axis = 0; axis < x->rank; axis++) {
        if (mask >> axis & 1) {
            apart |= job->whole.inner > 1 && x->shape[axis] > 1;
            job->whole.length *= x->shape[axis];
        } else {
            *(job->whole.length > 1 ? &job->whole.inner : &job->whole.outer) *= x->shape[axis];
        }
    }
    if (x->count == 0 || apart)
        job->whole = (Around){job->out->count, x->count / job->out->count, 1};
    if (x->count == 0 || !apart)
        return ORTB_OK;
    int64_t strides[ORTB_MAX_RANK];
    dense_strides(strides, x->rank, x->shape);
    Walk walk;
    walk.rank = 0;
    for (uint32_t reduced = 0; reduced < 2; reduced++)
        for (int axis = 0; axis < x->rank; axis++)
            if ((mask >> axis & 1) == reduced)
                walk_append(&walk, x->shape[axis], strides[axis]);
    void *gathered;
    TRY(step_scratch(step, x->count, element_size(x->dtype), &gathered));
    copy_walk(step, gathered, x->data, &walk, element_size(x->dtype));
    job->x = gathered;
    return ORTB_OK;
}

static OrtbStatus run_reduce(Step *step, const Reduce *params) {
    const OrtbValue *x = step->in[0], *axes = step->in[1];
    REQUIRE(x->dtype == ORTB_FLOAT32 || x->dtype == ORTB_INT32 || x->dtype == ORTB_INT64,
            "the input has ONNX element type %d, which the model does not declare", x->dtype);
    uint32_t mask = (axes && axes->count) || params->empty_means_none ? 0 : UINT32_MAX;
    for (int64_t index = 0; axes && index < axes->count; index++) {
        int axis;
        TRY(step_axis(step, index_at(axes, index), x->rank, &axis));
        mask |= 1u << axis;
    }
    int64_t shape[ORTB_MAX_RANK];
    int rank = 0;
    for (int axis = 0; axis < x->rank; axis++)
        if (params->keep_dims || !(mask >> axis & 1))
            shape[rank++] = mask >> axis & 1 ? 1 : x->shape[axis];
    TRY(step_output(step, 0, x->dtype, rank, shape));
    ReduceJob job = {.out = step->out[0], .kind = (int)params->kind};
    if (job.out->count == 0)
        return ORTB_OK;
    TRY(arrange(step, x, mask, &job));
    if (x->dtype == ORTB_FLOAT32)
        step_parallel(step, reduce_floats, &job,
                      job.whole.outer * ceil_div(job.whole.inner, COLUMNS),
                      job.whole.length * min_i64(job.whole.inner, COLUMNS) / 2 + 16);
    else
        step_parallel(step, reduce_integers, &job, job.out->count, 2 * job.whole.length);
    return ORTB_OK;
}
DEFINE_STEP(reduce, "tI", Reduce, run_reduce);
