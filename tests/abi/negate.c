/* A provider for float32 Neg, on the bare ABI. Loading it creates the file named by MARKER. */
#include <stdio.h>
#include <string.h>

#include "ortb.h"

static const OrtbProviderHost *host;

__attribute__((constructor)) static void leave_marker(void) {
    fclose(fopen(MARKER, "w"));
}

static OrtbStatus create(void *context, OrtbCall *call, const OrtbSettings *settings,
                         OrtbInstance *out) {
    (void)context, (void)call, (void)settings, (void)out;
    return ORTB_OK;
}

static OrtbStatus claim(void *instance, OrtbCall *call, const OrtbGraph *graph, OrtbClaim *claims) {
    (void)instance;
    int taken = 0; /* at most one, so that a partition is one node */
    for (int32_t i = 0; i < graph->node_count; i++) {
        const OrtbNode *node = &graph->nodes[i];
        if (claims[i] == ORTB_OFFERED && strcmp(node->op_type, "Neg") == 0 &&
            graph->values[node->inputs[0]].type->dtype == ORTB_FLOAT32 && !taken++)
            claims[i] = ORTB_CLAIMED;
        else
            host->decline(call, i, "it takes one float32 Neg");
    }
    return ORTB_OK;
}

static OrtbStatus compile(void *instance, OrtbCall *call, const OrtbGraph *graph,
                          OrtbExecutable *out) {
    (void)instance, (void)out;
    char line[64];
    snprintf(line, sizeof line, "compiled %d node, hash %u", graph->node_count,
             host->murmurhash3_x86_32("foo", 3, 0));
    host->log(call, ORTB_LOG_WARNING, line);
    return ORTB_OK;
}

static void negate(void *context, int64_t begin, int64_t end, int32_t worker) {
    (void)worker;
    float **data = context;
    for (int64_t i = begin; i < end; i++)
        data[1][i] = -data[0][i];
}

static OrtbStatus run(void *state, OrtbCall *call, OrtbValue *const *inputs, OrtbValue **outputs) {
    (void)state;
    const OrtbValue *x = inputs[0];
    OrtbStatus status = host->tensor_new(call, x->dtype, x->rank, x->shape, ORTB_ON_HOST, outputs);
    if (status == ORTB_OK)
        host->parallel_for(call, negate, (float *[]){x->data, outputs[0]->data}, x->count, 7);
    return status;
}

static void release(void *instance, void *executable) {
    (void)instance, (void)executable;
}

static void destroy(void *instance) {
    (void)instance;
}

static const OrtbProvider table = {
    ORTB_PROVIDER_STAMP, .name = "negate", .version = "1",     .create = create,   .claim = claim,
    .compile = compile,  .run = run,       .release = release, .destroy = destroy,
};

ORTB_DEFINE_PROVIDER(table, host);
