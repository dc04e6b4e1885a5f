/* The step for attention, which works out its shapes as the unfused operators would. */
#include "dense/attention.h"

/* Inputs: query, key, value, an added mask, a condition. See `Attention` in ort_bridge.patterns. */
STEP_PARAMS(Attention, Ints query_perm; Ints key_perm; Ints value_perm; Ints result_perm;
            float scale; float fill; int32_t keeps_where; int32_t zero_nan;);

/* A tensor after a transposition, if there is one, and with leading axes of size 1. */
static Heads heads_of(const OrtbValue *tensor, const int64_t *perm) {
    Heads heads = {tensor ? tensor->data : NULL, {1, 1, 1, 1}, {0}};
    int rank = tensor ? tensor->rank : 0;
    int64_t strides[ATTENTION_RANK];
    broadcast_strides(rank, tensor ? tensor->shape : NULL, rank, strides);
    for (int axis = 0; axis < rank; axis++) {
        int64_t source = perm ? perm[axis] : axis;
        heads.shape[ATTENTION_RANK - rank + axis] = tensor->shape[source];
        heads.strides[ATTENTION_RANK - rank + axis] = strides[source];
    }
    return heads;
}

/* The shape of the weights, after the masks and the value have broadcast against the scores. */
static OrtbStatus weights_shape(Step *step, const AttentionJob *job, int64_t *shape) {
    const int64_t *query = job->query.shape, *key = job->key.shape, *value = job->value.shape;
    int rank = ATTENTION_RANK;
    REQUIRE(query[AT_COLUMN] == key[AT_ROW], "cannot multiply the query %s by the key %s",
            DIMS(rank, query), DIMS(rank, key));
    memcpy(shape, query, sizeof job->query.shape);
    shape[AT_COLUMN] = key[AT_COLUMN];
    TRY(step_broadcast(step, &rank, shape, rank, (int64_t[]){key[AT_BATCH], key[AT_HEAD], 1, 1}));
    TRY(step_broadcast(step, &rank, shape, rank, job->condition.shape));
    TRY(step_broadcast(step, &rank, shape, rank, job->mask.shape));
    REQUIRE(shape[AT_COLUMN] == value[AT_ROW], "cannot multiply the weights %s by the value %s",
            DIMS(rank, shape), DIMS(rank, value));
    return step_broadcast(step, &rank, shape, rank,
                          (int64_t[]){value[AT_BATCH], value[AT_HEAD], 1, 1});
}

static OrtbStatus run_attention(Step *step, const Attention *params) {
    int rank = (int)params->query_perm.count;
    for (int index = 0; index < step->input_count; index++) {
        const OrtbValue *input = step->in[index];
        REQUIRE(!input || input->rank == rank || (index > 2 && input->rank < rank),
                "an operand has the shape %s, where the model declares rank %d", SHAPE(input),
                rank);
    }
    AttentionJob job = {.group = 1,
                        .query = heads_of(step->in[0], params->query_perm.items),
                        .key = heads_of(step->in[1], params->key_perm.items),
                        .value = heads_of(step->in[2], params->value_perm.items),
                        .mask = heads_of(step->in[3], NULL),
                        .condition = heads_of(step->in[4], NULL),
                        .keeps_where = params->keeps_where,
                        .zero_nan = params->zero_nan,
                        .scale = params->scale,
                        .fill = params->fill};
    int64_t shape[ORTB_MAX_RANK], permuted[ATTENTION_RANK], inverse[ATTENTION_RANK];
    TRY(weights_shape(step, &job, shape));
    job.batch = shape[AT_BATCH];
    job.heads = shape[AT_HEAD];
    job.queries = shape[AT_ROW];
    job.keys = shape[AT_COLUMN];
    job.depth = job.query.shape[AT_COLUMN];
    job.value_depth = shape[AT_COLUMN] = job.value.shape[AT_COLUMN];
    for (int axis = 0; axis < rank; axis++) {
        permuted[axis] = shape[ATTENTION_RANK - rank + params->result_perm.items[axis]];
        inverse[params->result_perm.items[axis]] = axis;
    }
    TRY(step_output(step, 0, ORTB_FLOAT32, rank, permuted));
    OrtbValue *result = step->out[0];
    if (result->count == 0)
        return ORTB_OK;
    if (job.keys == 0) {
        memset(result->data, 0, result->size);
        return ORTB_OK;
    }
    job.result = heads_of(result, inverse);
    return ISA_PICK(step->isa, attend)(step, &job);
}
DEFINE_STEP(attention, "fffFB", Attention, run_attention);
