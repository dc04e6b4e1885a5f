/* A panel of rows of attention, which lie along the lanes, for the forward and backward passes. */
#pragma once

#include "isa/dense/attend.h"

enum {
    /* A multiple of the tile's height and of LANES. The scores and values of a block fit in L1. */
    BLOCK_KEYS = 96,
};

typedef struct Panel {
    int64_t first_row, rows, vectors;
    int64_t first_key, end_key; /* what some row sees */
    float *queries, *sums;
    Place places[PANEL_WIDTH]; /* the last row's fills the spare lanes */
    float largest[PANEL_WIDTH], total[PANEL_WIDTH];
} Panel;

static Place next_place(const AttentionJob *job, Place place, int64_t first_head) {
    if (++place.head == first_head + job->group)
        return (Place){place.batch, first_head, place.query + 1};
    return place;
}

INLINE void store_transposed(vec square[LANES], float *target) {
    vec_transpose(square);
    EACH (i, LANES)
        vec_store(target + i * PANEL_WIDTH, square[i]);
}

static void load_panel(const AttentionJob *job, int64_t matrix, Panel *panel) {
    Place place = place_of(job, matrix, panel->first_row);
    int64_t first_head = place.head - place.head % job->group;
    panel->first_key = max_i64(0, place.query + job->first_seen);
    panel->vectors = ceil_div(panel->rows, LANES);
    for (int64_t row = 0; row < panel->vectors * LANES; row++) {
        panel->places[row] = place;
        if (row + 1 < panel->rows)
            place = next_place(job, place, first_head);
    }
    panel->end_key = min_i64(job->keys, place.query + job->last_seen + 1);
    for (int64_t lane = 0; lane < panel->vectors * LANES; lane += LANES) {
        int64_t offsets[LANES];
        for (int i = 0; i < LANES; i++)
            offsets[i] = offset_at(&job->query, panel->places[lane + i]);
        const float *data = job->query.data, scale = job->scale;
        int64_t column = 0, whole = job->query.strides[AT_COLUMN] == 1 ? job->depth - LANES : -1;
        for (; column <= whole; column += LANES) {
            vec square[LANES];
            EACH (i, LANES)
                square[i] = vec_load(data + offsets[i] + column) * scale;
            store_transposed(square, panel->queries + column * PANEL_WIDTH + lane);
        }
        for (; column < job->depth; column += LANES) {
            vec square[LANES];
            for (int i = 0; i < LANES; i++)
                square[i] = load_query(job, offsets[i], column);
            store_transposed(square, panel->queries + column * PANEL_WIDTH + lane);
        }
    }
}

/* Leaves out the last keys as far as the mask hides them from every row, as a causal one does. */
static void skip_hidden_keys(const AttentionJob *job, Panel *panel) {
    if (!job->mask.data || job->mask.strides[AT_COLUMN] != 1)
        return;
    int64_t seen = LANES, last_offset = -1; /* some stay, so that every sum is set */
    for (int64_t row = panel->rows - 1; row >= 0 && seen < panel->end_key; row--) {
        int64_t offset = offset_at(&job->mask, panel->places[row]), end = panel->end_key;
        if (offset == last_offset)
            continue;
        const float *mask = (const float *)job->mask.data + (last_offset = offset);
        while (end - LANES >= seen &&
               vec_sum(vec_from_int(vec_load(mask + end - LANES) != -INFINITY)) == 0)
            end -= LANES;
        seen = end;
    }
    panel->end_key = min_i64(panel->end_key, seen);
}

/* From here on, `scores` are those of one vector of rows, for `count` keys from `first`. */
INLINE void apply_mask(const AttentionJob *job, bool is_condition, const Place *places,
                       int64_t first, int64_t count, float *scores) {
    const Heads *mask = is_condition ? &job->condition : &job->mask;
    bool is_shared = !mask->strides[AT_ROW] && (job->group == 1 || !mask->strides[AT_HEAD]);
    int64_t offsets[LANES], step = mask->strides[AT_COLUMN];
    offsets[0] = offset_at(mask, places[0]);
    for (int64_t key = 0, at = offsets[0] + first * step; is_shared && key < count;
         key++, at += step, scores += PANEL_WIDTH) {
        float own =
            is_condition ? ((const uint8_t *)mask->data)[at] : ((const float *)mask->data)[at];
        vec_store(scores, masked(job, is_condition, vec_load(scores), vec_splat(own)));
    }
    if (is_shared)
        return;
    for (int i = 1; i < LANES; i++)
        offsets[i] = offset_at(mask, places[i]);
    for (int64_t key = 0; key < count; key += LANES, scores += LANES * PANEL_WIDTH) {
        vec square[LANES];
        EACH (i, LANES)
            square[i] = load_mask(mask, is_condition, offsets[i], first + key, count - key);
        vec_transpose(square);
        EACH (i, LANES) { /* past the last key there is room, which is never read */
            float *row = scores + i * PANEL_WIDTH;
            vec_store(row, masked(job, is_condition, vec_load(row), square[i]));
        }
    }
}

static void apply_band(const AttentionJob *job, const Place *places, int64_t first, int64_t count,
                       float *scores) {
    if (places[LANES - 1].query + job->first_seen <= first &&
        places[0].query + job->last_seen >= first + count - 1)
        return;
    ivec low = {0}, high = {0};
    for (int i = 0; i < LANES; i++) {
        low[i] = (int32_t)max_i64(0, min_i64(count, places[i].query + job->first_seen - first));
        high[i] = (int32_t)max_i64(-1, min_i64(count, places[i].query + job->last_seen - first));
    }
    for (int32_t key = 0; key < count; key++, scores += PANEL_WIDTH) {
        vec kept = vec_select(low <= key, vec_load(scores), vec_splat(-INFINITY));
        vec_store(scores, vec_select(high >= key, kept, vec_splat(-INFINITY)));
    }
}
