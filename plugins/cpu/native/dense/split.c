/* Shares matrix products among threads. */
#include "dense/gemm.h"

enum {
    /* About three microseconds of multiplications: less is not worth another thread. */
    LEAST_TASK_COST = 1 << 17,
    /* Enough that a thread which falls behind can be helped. */
    TASKS_PER_THREAD = 4,
    /* Fetching a panel costs about as much as using it for this many rows. */
    FETCH_ROWS = 4,
};

Split split_products(int threads, int64_t count, int64_t rows, int64_t block_rows, int64_t panels,
                     int64_t panel_cost) {
    Split split = {rows, panels, ceil_div(rows, block_rows), 1, 0, false};
    int64_t cost = saturating_product(saturating_product(count, rows + FETCH_ROWS),
                                      saturating_product(panels, panel_cost));
    int64_t wanted = min_i64(cost / LEAST_TASK_COST, (int64_t)threads * TASKS_PER_THREAD);
    split.parallel = threads > 1 && wanted > 1;
    if (split.parallel && count * split.row_blocks < wanted) {
        /* A whole number of tasks for each thread, where the panels allow it. */
        int64_t blocks = count * split.row_blocks;
        split.chunks = min_i64(panels, ceil_div(wanted, blocks));
        while (split.chunks < panels && blocks * split.chunks % threads)
            split.chunks++;
        int64_t more_blocks = min_i64(ceil_div(wanted, count * split.chunks), rows / TILE_ROWS);
        split.row_blocks = max_i64(split.row_blocks, more_blocks);
    }
    if (split.parallel && split.row_blocks > 1 && count * split.row_blocks * split.chunks % threads)
        split.row_blocks = min_i64(round_up(split.row_blocks, threads), ceil_div(rows, TILE_ROWS));
    split.tasks = count * split.row_blocks * split.chunks;
    return split;
}

Piece split_piece(const Split *split, int64_t task) {
    int64_t chunk = task % split->chunks, block = task / split->chunks % split->row_blocks;
    /* Blocks hold whole tiles, as far as the rows go. */
    int64_t tiles = ceil_div(split->rows, TILE_ROWS);
    int64_t first = even_share(tiles, split->row_blocks, block) * TILE_ROWS;
    int64_t end = min_i64(split->rows, even_share(tiles, split->row_blocks, block + 1) * TILE_ROWS);
    return (Piece){task / split->chunks / split->row_blocks, first, end - first,
                   even_share(split->panels, split->chunks, chunk),
                   even_share(split->panels, split->chunks, chunk + 1)};
}

void split_run(Step *step, const Split *split, OrtbTaskFunction task, void *context) {
    enum { GRAINS_PER_THREAD = 16 };
    if (split->parallel)
        host->parallel_for(step->call, task, context, split->tasks,
                           ceil_div(split->tasks, (int64_t)step->threads * GRAINS_PER_THREAD));
    else
        task(context, 0, split->tasks, 0);
}
