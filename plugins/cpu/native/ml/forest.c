/* Tree ensembles. operators/ml/forest.py describes the table of tests, and has checked that every
 * index in it is in range and that `depths` steps bring a walk to a leaf. */
#include <math.h>

#include "step.h"

enum {
    /* Each step of a walk waits for two loads in a row. This many walks at once hide that wait,
     * and still fit the registers. */
    WALKS = 8,
    /* These rows go through one tree before the next, so that the tree is fetched once for them,
     * while the keys of a hundred features still fit the first-level cache. */
    BLOCK_ROWS = 32,
    /* A deep tree is mostly much shallower: look this often for whether all walks have ended. */
    STEPS_BETWEEN_LOOKS = 4,
};

enum { AVERAGE, SUM, MIN, MAX };
enum { NONE, SOFTMAX, LOGISTIC, SOFTMAX_ZERO };

/* A key passes if it lies at most `span` above `low`, and then leads to `next`; else to the test
 * after that. Any key passes a leaf, which keeps its votes in place of `low`. */
typedef struct Test {
    union {
        uint64_t low;
        double weight; /* if every leaf has one vote */
        struct {
            uint32_t first_vote, vote_count;
        };
    };
    uint64_t span;
    uint32_t column, next;
} Test;

/* `targets` and `weights` are those of each vote. Without `weights`, the votes are summed, every
 * leaf has one, and `targets` has the target of each tree. */
STEP_PARAMS(Forest, const Test *tests; Ints depths; int64_t steps_in_a_row; Ints features;
            int64_t last_feature; const int64_t *targets; const double *weights; const double *base;
            int64_t target_count; int32_t aggregate; int32_t transform; int32_t output_type;
            int32_t binary; int32_t complement;);

typedef struct Job {
    const Forest *forest;
    const OrtbValue *x;
    OrtbValue *scores;
    int64_t *best;
    int64_t rows, width, block_rows, columns;
    uint64_t *keys; /* for each worker: [feature][BLOCK_ROWS] */
    double *sums;   /* for each worker: [BLOCK_ROWS][columns] */
} Job;

static inline uint64_t key_of(double x) {
    uint64_t bits;
    x += 0.0; /* makes -0 equal to 0 */
    memcpy(&bits, &x, sizeof bits);
    return x != x ? UINT64_MAX : bits ^ ((0 - (bits >> 63)) | UINT64_C(1) << 63);
}

static inline double number_at(const OrtbValue *x, int64_t index) {
    if (x->dtype == ORTB_FLOAT32)
        return ((const float *)x->data)[index];
    return x->dtype == ORTB_FLOAT64 ? ((const double *)x->data)[index] : (double)index_at(x, index);
}

/* Takes WALKS walks to their leaves. They read successive rows, or with `row_step` 0 the same. */
static inline __attribute__((always_inline)) void walk(const Test *tests, const uint64_t *keys,
                                                       int row_step, int64_t depth, uint64_t *at) {
    for (int64_t taken = 1; taken <= depth; taken++) {
#pragma GCC unroll WALKS
        for (int lane = 0; lane < WALKS; lane++) {
            const Test *test = &tests[at[lane]];
            uint64_t key = keys[(uint64_t)test->column * BLOCK_ROWS + lane * row_step];
            at[lane] = (uint64_t)test->next + (key - test->low > test->span);
        }
        if (taken % STEPS_BETWEEN_LOOKS == 0 && depth - taken >= STEPS_BETWEEN_LOOKS) {
            uint64_t moving = 0;
#pragma GCC unroll WALKS
            for (int lane = 0; lane < WALKS; lane++)
                moving |= tests[at[lane]].next ^ at[lane]; /* only a leaf leads to itself */
            if (!moving)
                return;
        }
    }
}

static inline void vote(const Forest *forest, int64_t tree, const Test *leaf, double *sums) {
    if (!forest->weights) {
        sums[forest->targets[tree]] += leaf->weight;
        return;
    }
    for (int64_t index = 0; index < leaf->vote_count; index++) {
        double *sum = &sums[forest->targets[leaf->first_vote + index]];
        double weight = forest->weights[leaf->first_vote + index];
        if (forest->aggregate <= SUM)
            *sum += weight;
        else
            *sum = forest->aggregate == MIN ? fmin(*sum, weight) : fmax(*sum, weight);
    }
}

/* For `rows` that are a multiple of WALKS. */
static void vote_on_rows(const Forest *shared, const uint64_t *keys, int64_t rows,
                         double *restrict sums, int64_t columns) {
    const Forest forest = *shared;
    for (int64_t tree = 0; tree < forest.depths.count; tree++) {
        for (int64_t row = 0; row < rows; row += WALKS) {
            uint64_t at[WALKS];
#pragma GCC unroll WALKS
            for (int lane = 0; lane < WALKS; lane++)
                at[lane] = (uint64_t)tree;
            walk(forest.tests, keys + row, 1, forest.depths.items[tree], at);
#pragma GCC unroll WALKS
            for (int lane = 0; lane < WALKS; lane++)
                vote(&forest, tree, &forest.tests[at[lane]], sums + (row + lane) * columns);
        }
    }
}

/* A row that has no company walks several trees at once. */
static void vote_on_row(const Forest *shared, const uint64_t *keys, double *restrict sums) {
    const Forest forest = *shared;
    int64_t trees = forest.depths.count;
    for (int64_t first = 0; first < trees; first += WALKS) {
        uint64_t at[WALKS];
        int64_t depth = 0;
#pragma GCC unroll WALKS
        for (int lane = 0; lane < WALKS; lane++) {
            at[lane] = (uint64_t)min_i64(first + lane, trees - 1);
            depth = max_i64(depth, forest.depths.items[at[lane]]);
        }
        walk(forest.tests, keys, 0, depth, at);
#pragma GCC unroll WALKS
        for (int lane = 0; lane < WALKS; lane++)
            if (first + lane < trees)
                vote(&forest, first + lane, &forest.tests[at[lane]], sums);
    }
}

static void softmax(double *scores, int64_t count, bool skip_zeros) {
    const double negligible = 1e-7;
    double peak = -INFINITY, total = 0;
    for (int64_t index = 0; index < count; index++)
        peak = scores[index] > peak ? scores[index] : peak;
    for (int64_t index = 0; index < count; index++) {
        bool skipped = skip_zeros && fabs(scores[index]) <= negligible;
        total += scores[index] = skipped ? 0 : exp(scores[index] - peak);
    }
    for (int64_t index = 0; index < count; index++)
        scores[index] = total == 0 ? 1.0 / (double)count : scores[index] / total;
}

/* Turns one row's sums into its scores and its best class. */
static void finish_row(const Job *job, int64_t row, double *sums) {
    const Forest *forest = job->forest;
    int64_t columns = job->columns;
    for (int64_t target = 0; target < forest->target_count; target++) {
        if (forest->aggregate == AVERAGE)
            sums[target] /= (double)max_i64(forest->depths.count, 1);
        else if (forest->aggregate > SUM && isnan(sums[target]))
            sums[target] = 0; /* a target without a vote */
        sums[target] += forest->base[target];
    }
    if (forest->binary) {
        sums[1] = sums[0];
        sums[0] = forest->complement - sums[1];
    }
    int64_t best = 0;
    for (int64_t column = 1; column < columns; column++)
        best = (float)sums[column] > (float)sums[best] ? column : best;
    job->best[row] = best;

    if (forest->transform == SOFTMAX || forest->transform == SOFTMAX_ZERO)
        softmax(sums, columns, forest->transform == SOFTMAX_ZERO);
    for (int64_t column = 0; column < columns; column++) {
        double score = forest->transform == LOGISTIC ? 1 / (1 + exp(-sums[column])) : sums[column];
        if (job->scores->dtype == ORTB_FLOAT32)
            ((float *)job->scores->data)[row * columns + column] = (float)score;
        else
            ((double *)job->scores->data)[row * columns + column] = score;
    }
}

static void score_blocks(void *context, int64_t begin, int64_t end, int32_t worker) {
    const Job *job = context;
    const Forest *forest = job->forest;
    int64_t columns = job->columns;
    uint64_t *keys = job->keys + worker * forest->features.count * BLOCK_ROWS;
    double *sums = job->sums + worker * columns * job->block_rows;
    for (int64_t block = begin; block < end; block++) {
        int64_t first = block * job->block_rows, rows = min_i64(job->block_rows, job->rows - first);
        for (int64_t row = 0; row < rows; row++)
            for (int64_t column = 0; column < forest->features.count; column++) {
                int64_t index = (first + row) * job->width + forest->features.items[column];
                keys[column * BLOCK_ROWS + row] = key_of(number_at(job->x, index));
            }
        for (int64_t index = 0; index < rows * columns; index++)
            sums[index] = forest->aggregate <= SUM ? 0 : NAN;
        int64_t together = rows - rows % WALKS;
        if (together)
            vote_on_rows(forest, keys, together, sums, columns);
        for (int64_t row = together; row < rows; row++)
            vote_on_row(forest, keys + row, sums + row * columns);
        for (int64_t row = 0; row < rows; row++)
            finish_row(job, first + row, sums + row * columns);
    }
}

static OrtbStatus write_labels(Step *step, const OrtbValue *labels, const Job *job) {
    TRY(step_output(step, 1, labels->dtype, 1, &job->rows));
    for (int64_t row = 0; row < job->rows; row++) {
        if (labels->dtype == ORTB_STRING) {
            OrtbString label = ((const OrtbString *)labels->data)[job->best[row]];
            TRY(host->tensor_set_string(step->call, step->out[1], row, label.data, label.size));
        } else {
            ((int64_t *)step->out[1]->data)[row] = index_at(labels, job->best[row]);
        }
    }
    return ORTB_OK;
}

/* Inputs: the rows, and for a classifier a label for each column of the scores.
 * Outputs: the scores, and for a classifier each row's label. */
static OrtbStatus run_forest(Step *step, const Forest *forest) {
    const OrtbValue *x = step->in[0], *labels = step->in[1];
    REQUIRE(x->dtype == ORTB_FLOAT32 || x->dtype == ORTB_FLOAT64 || x->dtype == ORTB_INT32 ||
                x->dtype == ORTB_INT64,
            "the input must hold float, double, int32 or int64");
    REQUIRE(x->rank == 1 || x->rank == 2, "the input has shape %s; expected [rows, features]",
            SHAPE(x));
    Job job = {.forest = forest, .x = x, .rows = x->rank == 2 ? x->shape[0] : 1};
    job.width = x->shape[x->rank - 1];
    job.columns = forest->binary ? 2 : forest->target_count;
    REQUIRE(job.width > forest->last_feature,
            "the input has %ld features; the trees read feature %ld", job.width,
            forest->last_feature);
    TRY(step_output(step, 0, forest->output_type, 2, (int64_t[]){job.rows, job.columns}));
    job.scores = step->out[0];

    /* Smaller blocks, if that gives each thread one. */
    int64_t groups = ceil_div(job.rows, (int64_t)step->threads * WALKS);
    job.block_rows = min_i64(max_i64(groups, 1) * WALKS, BLOCK_ROWS);
    TRY(step_scratch(step, step->threads * forest->features.count, BLOCK_ROWS * 8, &job.keys));
    TRY(step_scratch(step, step->threads * job.columns, job.block_rows * 8, &job.sums));
    TRY(step_scratch(step, job.rows, sizeof *job.best, &job.best));
    int64_t cost = job.block_rows * (forest->steps_in_a_row + forest->features.count) * 4;
    step_parallel(step, score_blocks, &job, ceil_div(job.rows, job.block_rows), cost);
    return labels ? write_labels(step, labels, &job) : ORTB_OK;
}
DEFINE_STEP(forest, "tA", Forest, run_forest);
