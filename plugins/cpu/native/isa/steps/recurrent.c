/* LSTM and GRU with their default activations. The input's share of the gates is one product for
 * the whole sequence; each time step then adds the hidden state's. */
#include "dense/gemm.h"
#include "isa/simd_math.h"

/* Weights are packed, one direction after the other. A GRU's `recall` covers the update and reset
 * gates, and `recall_new` the candidate. `bias` holds every bias that is simply added. */
STEP_PARAMS(Recurrent, int64_t gates; int64_t size; int64_t input_size; int64_t directions;
            int64_t reverse; int64_t linear_before_reset; const float *weights; const float *recall;
            const float *recall_new; const float *bias; const float *bias_new;);

enum { GRU_GATES = 3, LSTM_GATES = 4 };

typedef struct Layer {
    Step *step;
    const Recurrent *params;
    bool side_by_side; /* each direction has a thread of its own */
    int64_t time, batch;
    const int32_t *lengths;
    float *sums;     /* directions x time x batch x gates x size */
    float *y;        /* or NULL */
    float *h, *c;    /* directions x batch x size; a GRU uses `c` as scratch */
    float *recalled; /* likewise, for a GRU */
} Layer;

/* c = a b + bias + residual, where b is the packed matrix of this direction. */
static OrtbStatus multiply(const Layer *layer, int64_t direction, Gemm gemm, const float *packed,
                           const float *bias, const float *residual) {
    Isa isa = layer->step->isa;
    gemm.packed = packed + direction * gemm_packed_size(isa, gemm.run, gemm.columns);
    gemm.epilogue.bias = bias ? bias + direction * gemm.columns : NULL;
    gemm.epilogue.residual = residual;
    if (!layer->side_by_side)
        return gemm_run(layer->step, &gemm);
    gemm_serial(isa, &gemm);
    return ORTB_OK;
}

#define LOAD(row) vec_load_upto((row) + i, size - i)
#define STORE(row, x) vec_store_upto((row) + i, x, size - i)

/* ONNX orders the gates: input, output, forget, cell. */
static void lstm_cell(const float *sums, float *h, float *c, int64_t size) {
    for (int64_t i = 0; i < size; i += LANES) {
        vec cell = vec_sigmoid(LOAD(sums + 2 * size)) * LOAD(c) +
                   vec_sigmoid(LOAD(sums)) * vec_tanh(LOAD(sums + 3 * size));
        STORE(c, cell);
        STORE(h, vec_sigmoid(LOAD(sums + size)) * vec_tanh(cell));
    }
}

/* ONNX orders the gates: update, reset, candidate. */
static void gru_reset(const float *sums, const float *source, float *target, int64_t size) {
    for (int64_t i = 0; i < size; i += LANES)
        STORE(target, vec_sigmoid(LOAD(sums + size)) * LOAD(source));
}

static void gru_cell(const float *sums, const float *recalled, float *h, int64_t size) {
    for (int64_t i = 0; i < size; i += LANES) {
        vec update = vec_sigmoid(LOAD(sums));
        vec candidate = vec_tanh(LOAD(sums + 2 * size) + LOAD(recalled));
        STORE(h, (1 - update) * candidate + update * LOAD(h));
    }
}

static OrtbStatus recall_candidate(const Layer *layer, int64_t direction, const float *sums) {
    const Recurrent *params = layer->params;
    int64_t size = params->size, batch = layer->batch, first = direction * batch * size;
    float *h = layer->h + first, *reset_h = layer->c + first, *recalled = layer->recalled + first;
    bool late = params->linear_before_reset;
    for (int64_t row = 0; !late && row < batch; row++)
        gru_reset(sums + row * GRU_GATES * size, h + row * size, reset_h + row * size, size);
    TRY(multiply(layer, direction,
                 gemm_of(batch, size, size, late ? h : reset_h, size, recalled, size),
                 params->recall_new, params->bias_new, NULL));
    for (int64_t row = 0; late && row < batch; row++)
        gru_reset(sums + row * GRU_GATES * size, recalled + row * size, recalled + row * size,
                  size);
    return ORTB_OK;
}

static OrtbStatus run_direction(const Layer *layer, int64_t direction) {
    const Recurrent *params = layer->params;
    int64_t size = params->size, width = params->gates * size, batch = layer->batch;
    bool is_lstm = params->gates == LSTM_GATES;
    float *all_sums = layer->sums + direction * layer->time * batch * width;
    int64_t first = direction * batch * size;
    TRY(multiply(layer, direction,
                 gemm_of(layer->time * batch, width, params->input_size, layer->step->in[0]->data,
                         params->input_size, all_sums, width),
                 params->weights, params->bias, NULL));
    for (int64_t turn = 0; turn < layer->time; turn++) {
        int64_t t = direction || params->reverse ? layer->time - 1 - turn : turn;
        float *sums = all_sums + t * batch * width;
        TRY(multiply(
            layer, direction,
            gemm_of(batch, is_lstm ? width : 2 * size, size, layer->h + first, size, sums, width),
            params->recall, NULL, sums));
        if (!is_lstm)
            TRY(recall_candidate(layer, direction, sums));
        for (int64_t row = 0, at = first; row < batch; row++, at += size, sums += width) {
            bool is_live = !layer->lengths || t < layer->lengths[row];
            if (is_live && is_lstm)
                lstm_cell(sums, layer->h + at, layer->c + at, size);
            else if (is_live)
                gru_cell(sums, layer->recalled + at, layer->h + at, size);
            if (!layer->y)
                continue;
            float *y = layer->y + t * params->directions * batch * size + at;
            if (is_live)
                memcpy(y, layer->h + at, (size_t)size * sizeof *y);
            else
                memset(y, 0, (size_t)size * sizeof *y);
        }
    }
    return ORTB_OK;
}

static void run_directions(void *context, int64_t begin, int64_t end, int32_t worker) {
    (void)worker;
    for (int64_t direction = begin; direction < end; direction++)
        run_direction(context, direction); /* serial products cannot fail */
}

/* A state starts as input `index + 1` and ends as output `index`. */
static OrtbStatus make_state(Step *step, const Layer *layer, int index, float **out_state) {
    int64_t size = layer->params->size, shape[3] = {layer->params->directions, layer->batch, size};
    const OrtbValue *initial = step->in[index + 1];
    REQUIRE(!initial || has_shape(initial, 3, shape),
            "an initial state must have shape %s, but has %s", DIMS(3, shape), SHAPE(initial));
    TRY(step_output(step, index, ORTB_FLOAT32, 3, shape));
    float *state = *out_state = step->out[index]->data;
    for (int64_t row = 0; row < shape[0] * shape[1]; row++) {
        /* As in onnxruntime, an empty sequence ends with zeros. */
        if (initial && (layer->lengths ? layer->lengths[row % layer->batch] : layer->time) > 0)
            memcpy(state + row * size, (float *)initial->data + row * size, (size_t)size * 4);
        else
            memset(state + row * size, 0, (size_t)size * 4);
    }
    return ORTB_OK;
}

/* Inputs: X, the lengths, the initial hidden and cell states. Outputs: Y and both final states. */
static OrtbStatus run_recurrent(Step *step, const Recurrent *params) {
    const OrtbValue *x = step->in[0], *lengths = step->in[1];
    REQUIRE(x->rank == 3 && x->shape[2] == params->input_size,
            "X must have shape [time, batch, %ld], but has %s", params->input_size, SHAPE(x));
    Layer layer = {.step = step, .params = params, .time = x->shape[0], .batch = x->shape[1]};
    if (lengths) {
        REQUIRE(has_shape(lengths, 1, &layer.batch),
                "sequence_lens has shape %s for a batch of %ld", SHAPE(lengths), layer.batch);
        layer.lengths = lengths->data;
        for (int64_t row = 0; row < layer.batch; row++)
            REQUIRE(layer.lengths[row] >= 0 && layer.lengths[row] <= layer.time,
                    "a sequence length is %d, but X has %ld steps", layer.lengths[row], layer.time);
    }
    TRY(make_state(step, &layer, 1, &layer.h));
    TRY(make_state(step, &layer, 2, &layer.c));
    if (step_wants(step, 0)) {
        int64_t shape[4] = {layer.time, params->directions, layer.batch, params->size};
        TRY(step_output(step, 0, ORTB_FLOAT32, 4, shape));
        layer.y = step->out[0]->data;
    }
    if (x->count == 0)
        return ORTB_OK;
    TRY(step_scratch(step, params->directions * layer.time * layer.batch,
                     params->gates * params->size * (int64_t)sizeof(float), &layer.sums));
    if (params->gates == GRU_GATES)
        TRY(step_scratch(step, step->out[1]->count, sizeof(float), &layer.recalled));
    layer.side_by_side = params->directions == 2 && (step->threads == 2 || layer.batch < TILE_ROWS);
    if (layer.side_by_side)
        step_parallel(step, run_directions, &layer, 2, layer.time * params->size * params->size);
    for (int64_t direction = 0; !layer.side_by_side && direction < params->directions; direction++)
        TRY(run_direction(&layer, direction));
    return ORTB_OK;
}
DEFINE_STEP(recurrent, "fWFF", Recurrent, run_recurrent);
