/* Uses each part of the C kernel table. */
#include "ortb_kernels.h"

enum { OPTION_OFFSET, OPTION_GREETING };

static const OrtbOptionSpec options[] = {
    [OPTION_OFFSET] = {"offset", ORTB_OPTION_FLOAT, "0", .help = "Added to each result."},
    [OPTION_GREETING] = {"greeting", ORTB_OPTION_STRING, "hello", "hello|ahoy", .help = ""},
};

static const char *needs_constant_weights(const OrtbGraph *graph, const OrtbNode *node) {
    return graph->values[node->inputs[1]].constant ? NULL : "the weights are not constant";
}

static OrtbStatus sum_weights(OrtbKernelCall *kernel) {
    const OrtbValue *weights = kernel->inputs[1];
    if (weights->count == 0)
        return ortb_kernel_fail(kernel, ORTB_INVALID_GRAPH, "there are no weights");
    float *sum = kernel->state = calloc(1, sizeof *sum);
    for (int64_t i = 0; i < weights->count; i++)
        *sum += ((const float *)weights->data)[i];
    return ORTB_OK;
}

static OrtbStatus scale(OrtbKernelCall *kernel) {
    const OrtbValue *x = kernel->inputs[0], *bias = ortb_input(kernel, 2);
    float offset = (float)kernel->options[OPTION_OFFSET].real;
    offset += bias && bias->count ? *(const float *)bias->data : 0;
    ORTB_TRY(ortb_output(kernel, 0, ORTB_FLOAT32, x->rank, x->shape));
    for (int64_t i = 0; i < x->count; i++)
        ((float *)kernel->outputs[0]->data)[i] =
            ((const float *)x->data)[i] * *(float *)kernel->state + offset;
    return ORTB_OK;
}

/* Spells out its attributes, and returns the tensor among them as a second output if asked to. */
static OrtbStatus describe(OrtbKernelCall *kernel) {
    const OrtbNode *node = kernel->node;
    const OrtbAttribute *sizes = ortb_attribute(node, "sizes", ORTB_ATTRIBUTE_INTS);
    const OrtbAttribute *table = ortb_attribute(node, "table", ORTB_ATTRIBUTE_TENSOR);
    char text[100];
    snprintf(text, sizeof text, "%s %s %d %d", kernel->options[OPTION_GREETING].text,
             ortb_text(node, "who", "nobody"), (int)ortb_int(node, "count", -1),
             sizes ? (int)((const int64_t *)sizes->data)[sizes->count - 1] : 0);
    if (table && ortb_has_output(node, 1))
        kernel->outputs[1] = kernel->host->value_retain(*(OrtbValue *const *)table->data);
    ORTB_TRY(ortb_output(kernel, 0, ORTB_STRING, 0, NULL));
    return kernel->host->tensor_set_string(kernel->call, kernel->outputs[0], 0, text, strlen(text));
}

#define FLOAT32 ORTB_TYPE(ORTB_FLOAT32)

static const OrtbKernel kernels[] = {
    {"Scale", "test", .since = 2, .until = 3, .inputs = 2, .types = {FLOAT32, FLOAT32, FLOAT32},
     .where = needs_constant_weights, .prepare = sum_weights, .release = free, .run = scale},
    {"Describe", "test", .attributes = "who count  sizes table", .run = describe},
};

ORTB_DEFINE_KERNEL_PROVIDER(kernels, .name = "table", .version = "1", ORTB_OPTIONS(options));
