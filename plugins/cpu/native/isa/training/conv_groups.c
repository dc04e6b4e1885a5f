/* Convolutions whose groups are so small that a vector holds several: depthwise ones, and those of
 * ResNeXt. Each lane is given its own group's channels, one after another, by a permutation. */
#include "isa/training/conv.h"
#include "steps/copy.h"

/* A bundle is as many groups as fit a vector. Each makes `width` numbers from `depth` others. */
typedef struct Bundles {
    int64_t groups, width, depth, size, count;
    ivec firsts; /* for each lane that is made, the first that it is made from */
} Bundles;

static Bundles bundles_of(const Layer *layer, bool is_transposed) {
    const int64_t channels = layer->window.channels / layer->groups,
                  filters = layer->filters / layer->groups;
    Bundles bundles = {layer->groups, is_transposed ? channels : filters,
                       is_transposed ? filters : channels,
                       .size = LANES / max_i64(channels, filters)};
    bundles.count = ceil_div(layer->groups, bundles.size);
    for (int lane = 0; lane < bundles.size * bundles.width; lane++)
        bundles.firsts[lane] = (int32_t)(lane / bundles.width * bundles.depth);
    return bundles;
}

static int64_t groups_in(const Bundles *bundles, int64_t bundle) {
    return min_i64(bundles->size, bundles->groups - bundle * bundles->size);
}

typedef struct Job {
    Bundles bundles;
    const Pass *pass;
    const WeightGradient *gradient;
    vec *weights; /* [tap, bundle, depth] */
    int64_t pixels, block_pixels;
} Job;

/* Adds one tap's products to `count` pixels. Several at once hide the latency of their sums. */
INLINE void add_products(int count, const Job *job, const vec *weights, const int64_t *own,
                         const int64_t *others) {
    const Bundles bundles = job->bundles;
    const float *sources[TILE_VECTORS];
    float *targets[TILE_VECTORS];
    EACH (i, count) {
        sources[i] = job->pass->source + others[i] * bundles.groups * bundles.depth;
        targets[i] = job->pass->target + own[i] * bundles.groups * bundles.width;
    }
    for (int64_t group = 0; group < bundles.groups; group += bundles.size) {
        const int64_t groups = min_i64(bundles.size, bundles.groups - group);
        vec inputs[TILE_VECTORS], sums[TILE_VECTORS];
        EACH (i, count) {
            inputs[i] = vec_load_upto(sources[i] + group * bundles.depth, groups * bundles.depth);
            sums[i] = vec_load_upto(targets[i] + group * bundles.width, groups * bundles.width);
        }
        for (int32_t k = 0; k < bundles.depth; k++, weights++)
            EACH (i, count)
                sums[i] += vec_permute(inputs[i], bundles.firsts + k) * *weights;
        EACH (i, count)
            vec_store_upto(targets[i] + group * bundles.width, sums[i], groups * bundles.width);
    }
}

static void convolve_blocks(void *context, int64_t begin, int64_t end, int32_t worker UNUSED) {
    const Job *job = context;
    const Pass *pass = job->pass;
    const int64_t width = job->bundles.groups * job->bundles.width;
    int64_t own[BLOCK_PIXELS], others[BLOCK_PIXELS];
    for (int64_t block = begin; block < end; block++) {
        const int64_t first = block * job->block_pixels,
                      count = min_i64(job->block_pixels, job->pixels - first);
        fill_pixels(pass->target + first * width, count, width, pass->bias, width);
        for (int64_t tap = 0; tap < pass->layer->taps; tap++) {
            const vec *weights = job->weights + tap * job->bundles.count * job->bundles.depth;
            int64_t pair = 0,
                    pairs = ISA_NAME(list_pairs)(&pass->layer->window, pass->is_transposed, tap,
                                                 first, count, own, others);
            for (; pair + TILE_VECTORS <= pairs; pair += TILE_VECTORS)
                add_products(TILE_VECTORS, job, weights, own + pair, others + pair);
            for (; pair < pairs; pair++)
                add_products(1, job, weights, own + pair, others + pair);
        }
    }
}

/* So few that their inputs and outputs stay in L2 for all the taps. */
static int64_t block_pixels(const Layer *layer) {
    enum { FLOATS = 32 << 10, LEAST = 16 };
    return min_i64(BLOCK_PIXELS,
                   max_i64(LEAST, FLOATS / max_i64(layer->filters, layer->window.channels)));
}

OrtbStatus ISA_NAME(run_small_groups)(Step *step, const Pass *pass) {
    const Layer *layer = pass->layer;
    Job job = {bundles_of(layer, pass->is_transposed), pass, .block_pixels = block_pixels(layer),
               .pixels = pass->is_transposed ? layer->input_pixels : layer->output_pixels};
    const Bundles *bundles = &job.bundles;
    const int64_t size = bundles->count * bundles->depth, width = bundles->width,
                  depth = bundles->depth;
    TRY(step_scratch(step, layer->taps * size, sizeof(vec), &job.weights));
    memset(job.weights, 0, (size_t)(layer->taps * size) * sizeof(vec));
    for (int64_t group = 0; group < layer->groups; group++)
        for (int64_t i = 0; i < width; i++)
            for (int64_t k = 0; k < depth; k++) {
                int64_t within = pass->is_transposed ? k * width + i : i * depth + k;
                const float *taps = pass->weights + (group * width * depth + within) * layer->taps;
                float *lane = (float *)&job.weights[group / bundles->size * depth + k] +
                              group % bundles->size * width + i;
                for (int64_t tap = 0; tap < layer->taps; tap++)
                    lane[tap * size * LANES] = taps[tap];
            }
    step_parallel(step, convolve_blocks, &job, ceil_div(job.pixels, job.block_pixels),
                  saturating_product(job.block_pixels * size, layer->taps));
    return ORTB_OK;
}

/* Adds a bundle's products for `count` of its channels, from number `k`. A group that is alone
 * in its bundle needs no permutation. */
INLINE void sum_pairs(int count, bool is_alone, const Job *job, int64_t bundle, int32_t k,
                      int64_t pairs, const int64_t *own, const int64_t *others, vec *sums) {
    const Bundles bundles = job->bundles;
    const int64_t groups = groups_in(&bundles, bundle);
    const float *x = job->gradient->x + bundle * bundles.size * bundles.depth;
    const float *dy = job->gradient->dy + bundle * bundles.size * bundles.width;
    vec totals[LANES] = {0};
    for (int64_t pair = 0; pair < pairs; pair++) {
        const float *pixel = x + others[pair] * bundles.groups * bundles.depth;
        vec inputs = is_alone ? (vec){0} : vec_load_upto(pixel, groups * bundles.depth);
        vec factor =
            vec_load_upto(dy + own[pair] * bundles.groups * bundles.width, groups * bundles.width);
        EACH (i, count)
            totals[i] += factor * (is_alone ? vec_splat(pixel[k + i])
                                            : vec_permute(inputs, bundles.firsts + (k + i)));
    }
    EACH (i, count)
        sums[k + i] += totals[i];
}

static void sum_bundles(const void *context, int64_t task UNUSED, Span part, float *dw,
                        float *scratch) {
    const Job *job = context;
    const Layer *layer = job->gradient->layer;
    const Bundles *bundles = &job->bundles;
    const int64_t depth = bundles->depth, size = bundles->count * depth;
    vec *sums = memset(scratch, 0, (size_t)(layer->taps * size) * sizeof(vec));
    int64_t own[BLOCK_PIXELS], others[BLOCK_PIXELS];
    for (int64_t first = part.begin; first < part.end; first += job->block_pixels)
        for (int64_t tap = 0; tap < layer->taps; tap++) {
            int64_t pairs =
                ISA_NAME(list_pairs)(&layer->window, false, tap, first,
                                     min_i64(job->block_pixels, part.end - first), own, others);
            for (int64_t bundle = 0; bundle < bundles->count; bundle++)
                for (int32_t k = 0; k < depth;) {
                    vec *to = sums + tap * size + bundle * depth;
                    if (depth == LANES)
                        sum_pairs(LANES, true, job, bundle, k, pairs, own, others, to), k += LANES;
                    else if (depth - k >= LANES / 2)
                        sum_pairs(LANES / 2, false, job, bundle, k, pairs, own, others, to),
                            k += LANES / 2;
                    else if (depth - k >= LANES / 4)
                        sum_pairs(LANES / 4, false, job, bundle, k, pairs, own, others, to),
                            k += LANES / 4;
                    else
                        sum_pairs(1, false, job, bundle, k, pairs, own, others, to), k++;
                }
        }
    const int64_t lanes = bundles->size * bundles->width;
    for (int64_t filter = 0; filter < layer->filters; filter++)
        for (int64_t k = 0; k < depth; k++) {
            const float *lane = (float *)&sums[filter / lanes * depth + k] + filter % lanes;
            for (int64_t tap = 0; tap < layer->taps; tap++)
                *dw++ = lane[tap * size * LANES];
        }
}

OrtbStatus ISA_NAME(sum_small_groups)(Step *step, const WeightGradient *gradient) {
    const Layer *layer = gradient->layer;
    Job job = {bundles_of(layer, false), .gradient = gradient, .block_pixels = block_pixels(layer)};
    int64_t size = layer->taps * job.bundles.count * job.bundles.depth * LANES;
    return ISA_NAME(sum_in_parts)(step, gradient,
                                  (Summation){sum_bundles, &job, 1, layer->output_pixels, size});
}

/* Adds the products of one line of outputs to the sums of some taps in a row of the kernel. */
INLINE void sum_line(int taps, const Slide *across, int64_t first_tap, int64_t channels,
                     const float *x, const float *dy, float *sums) {
    const int64_t stride = across->stride, gap = across->dilation,
                  padded = round_up(channels, LANES);
    const int64_t origin = first_tap * gap - across->before, steps = across->steps;
    const uint64_t width = across->size;
    for (int64_t channel = 0; channel < channels; channel += LANES) {
        const int64_t left = channels - channel;
        vec totals[8] = {0};
        for (int64_t step = 0, column = origin; step < steps; step++, column += stride) {
            const vec factor = vec_load_upto(dy + step * channels + channel, left);
            const float *first = x + column * channels + channel;
            if (left >= LANES && column >= 0 && (uint64_t)(column + (taps - 1) * gap) < width)
                EACH (tap, taps)
                    totals[tap] += factor * vec_load(first + tap * gap * channels);
            else
                EACH (tap, taps) {
                    if ((uint64_t)(column + tap * gap) < width)
                        totals[tap] += factor * vec_load_upto(first + tap * gap * channels, left);
                }
        }
        EACH (tap, taps)
            *(vec *)(sums + tap * padded + channel) += totals[tap];
    }
}

static void sum_lines(const void *context, int64_t task UNUSED, Span part, float *dw, float *sums) {
    const WeightGradient *gradient = context;
    const Layer *layer = gradient->layer;
    const Slide *down = &layer->window.slides[AXIS_HEIGHT], *across = down + 1;
    const int64_t channels = layer->filters, padded = round_up(channels, LANES);
    memset(sums, 0, (size_t)(layer->taps * padded) * sizeof(float));
    for (int64_t line = part.begin; line < part.end; line++) {
        const Lines lines = lines_under(&layer->window, line);
        const float *dy = gradient->dy + line * across->steps * channels;
        for (int64_t plane = lines.planes.begin; plane < lines.planes.end; plane++)
            for (int64_t row = lines.rows.begin; row < lines.rows.end; row++) {
                const float *x =
                    gradient->x + first_pixel(&layer->window, &lines, plane, row) * channels;
                for (int64_t tap = 0, left; (left = across->taps - tap) > 0;) {
                    float *to = sums + ((plane * down->taps + row) * across->taps + tap) * padded;
                    if (left >= 7)
                        sum_line(7, across, tap, channels, x, dy, to), tap += 7;
                    else if (left >= 5)
                        sum_line(5, across, tap, channels, x, dy, to), tap += 5;
                    else if (left >= 3)
                        sum_line(3, across, tap, channels, x, dy, to), tap += 3;
                    else
                        sum_line(1, across, tap, channels, x, dy, to), tap += 1;
                }
            }
    }
    ISA_NAME(transpose_elements)(dw, layer->taps, sums, padded, channels, layer->taps,
                                 sizeof(float));
}

OrtbStatus ISA_NAME(sum_depthwise)(Step *step, const WeightGradient *gradient) {
    const Layer *layer = gradient->layer;
    const int64_t lines = layer->output_pixels / layer->window.slides[AXIS_WIDTH].steps;
    const int64_t size = layer->taps * round_up(layer->filters, LANES);
    return ISA_NAME(sum_in_parts)(step, gradient, (Summation){sum_lines, gradient, 1, lines, size});
}
