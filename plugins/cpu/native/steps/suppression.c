/* NonMaxSuppression. */
#include "axes.h"
#include "ranking.h"

STEP_PARAMS(Suppression, int64_t centered;);

typedef struct Box {
    float low[2], high[2];
} Box;

typedef struct SuppressionJob {
    const OrtbValue *boxes, *scores;
    bool centered;
    int64_t count, limit; /* of boxes: in an image, and kept for a class */
    float most_overlap;
    const float *least_score; /* or NULL */
    Ranked *candidates;       /* `count` for each worker */
    Box *kept_boxes;          /* `limit` for each worker */
    int64_t *kept;            /* for each image and class: how many, then `limit` indices */
} SuppressionJob;

static float lesser(float a, float b) {
    return a < b ? a : b;
}
static float greater(float a, float b) {
    return a > b ? a : b;
}

static Box box_at(const float *numbers, bool centered) {
    Box box;
    for (int axis = 0; axis < 2; axis++) {
        float one = numbers[axis], other = numbers[2 + axis];
        if (centered)
            one -= other / 2, other = numbers[axis] + other / 2;
        /* A NaN makes the area NaN, and then the box overlaps nothing. */
        box.low[axis] = one < other ? one : other;
        box.high[axis] = one < other ? other : one;
    }
    return box;
}

static float area_of(Box box) {
    return (box.high[0] - box.low[0]) * (box.high[1] - box.low[1]);
}

static float overlap_of(Box a, Box b) {
    float shared = 1;
    for (int axis = 0; axis < 2; axis++)
        shared *=
            greater(lesser(a.high[axis], b.high[axis]) - greater(a.low[axis], b.low[axis]), 0);
    return shared / (area_of(a) + area_of(b) - shared);
}

/* Puts `item` at or below `hole`, in a heap with the worst on top. */
static inline void sift_down(Ranked *heap, int64_t count, int64_t hole, Ranked item) {
    for (int64_t child; (child = 2 * hole + 1) < count; hole = child) {
        child += child + 1 < count && is_worse(heap[child + 1], heap[child]);
        if (!is_worse(heap[child], item))
            break;
        heap[hole] = heap[child];
    }
    heap[hole] = item;
}

/* Reversed, so that the top of a heap is the best score, NaN last, and of equals the earlier. */
static Ranked candidate_of(const float *scores, int64_t index) {
    int32_t key = float_key(((const int32_t *)scores)[index]);
    return (Ranked){key == INT32_MAX ? key : -key, -index};
}

static void suppress_classes(void *context, int64_t begin, int64_t end, int32_t worker) {
    const SuppressionJob *job = context;
    Ranked *candidates = job->candidates + worker * job->count;
    Box *kept_boxes = job->kept_boxes + worker * job->limit;
    for (int64_t list = begin; list < end; list++) {
        const float *scores = (const float *)job->scores->data + list * job->count;
        const float *boxes =
            (const float *)job->boxes->data + list / job->scores->shape[1] * job->count * 4;
        int64_t passing = 0, *kept = job->kept + list * (1 + job->limit), found = 0;
        for (int64_t index = 0; index < job->count; index++) {
            candidates[passing] = candidate_of(scores, index);
            passing += !job->least_score || scores[index] > *job->least_score;
        }
        for (int64_t hole = passing / 2 - 1; hole >= 0; hole--)
            sift_down(candidates, passing, hole, candidates[hole]);
        while (passing-- > 0 && found < job->limit) {
            int64_t index = -candidates[0].index;
            sift_down(candidates, passing, 0, candidates[passing]);
            Box box = box_at(boxes + 4 * index, job->centered);
            int64_t rival = 0;
            while (rival < found && !(overlap_of(kept_boxes[rival], box) > job->most_overlap))
                rival++;
            if (rival == found) {
                kept_boxes[found++] = box;
                kept[found] = index;
            }
        }
        kept[0] = found;
    }
}

/* Inputs: boxes, scores, the most boxes for a class, and the thresholds of overlap and score. */
static OrtbStatus run_suppression(Step *step, const Suppression *params) {
    const OrtbValue *boxes = step->in[0], *scores = step->in[1];
    REQUIRE(scores->rank == 3 &&
                has_shape(boxes, 3, (int64_t[]){scores->shape[0], scores->shape[2], 4}),
            "boxes of shape %s do not fit scores of shape %s", SHAPE(boxes), SHAPE(scores));
    SuppressionJob job = {.boxes = boxes, .scores = scores, .centered = params->centered};
    job.count = scores->shape[2];
    if (step->in[2])
        TRY(read_scalar(step, step->in[2], "max_output_boxes_per_class", &job.limit));
    for (int index = 3; index < 5; index++)
        REQUIRE(!step->in[index] || step->in[index]->count == 1, "a threshold must be one number");
    job.most_overlap = step->in[3] ? *(const float *)step->in[3]->data : 0;
    job.least_score = step->in[4] ? step->in[4]->data : NULL;
    job.limit = min_i64(job.limit, job.count);

    int64_t classes = scores->shape[1], shape[2] = {0, 3};
    int64_t lists = job.limit > 0 ? scores->shape[0] * classes : 0;
    if (lists > 0) {
        int64_t threads = step->threads;
        TRY(step_scratch(step, job.count, threads * (int64_t)sizeof(Ranked), &job.candidates));
        TRY(step_scratch(step, job.limit, threads * (int64_t)sizeof(Box), &job.kept_boxes));
        TRY(step_scratch(step, lists * (1 + job.limit), sizeof(int64_t), &job.kept));
        step_parallel(step, suppress_classes, &job, lists, 8 * job.count);
    }
    for (int64_t list = 0; list < lists; list++)
        shape[0] += job.kept[list * (1 + job.limit)];
    TRY(step_output(step, 0, ORTB_INT64, 2, shape));
    int64_t *out = step->out[0]->data;
    for (int64_t list = 0; list < lists; list++) {
        const int64_t *kept = job.kept + list * (1 + job.limit);
        for (int64_t rank = 1; rank <= kept[0]; rank++, out += 3)
            out[0] = list / classes, out[1] = list % classes, out[2] = kept[rank];
    }
    return ORTB_OK;
}
DEFINE_STEP(suppression, "ffIFF", Suppression, run_suppression);
