/* Several threads share one session's workers, memory pool, values and profile. */
#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

#include "internal.h"

enum { THREADS = 4, CALLERS = 3, ROUNDS = 1500, SESSIONS = 6 };

typedef struct {
    OrtbCall *call;
    int32_t *cells;
    int64_t by_worker[THREADS]; /* plain memory: sharing a worker number would be a race */
    int64_t grain;
} Loop;

static void count_items(void *context, int64_t begin, int64_t end, int32_t worker) {
    (void)worker;
    *(_Atomic int64_t *)context += end - begin;
}

static void visit(void *context, int64_t begin, int64_t end, int32_t worker) {
    Loop *loop = context;
    assert(begin < end && end - begin <= loop->grain && worker < THREADS);
    for (int64_t i = begin; i < end; i++)
        loop->cells[i]++;
    loop->by_worker[worker] += end - begin;

    void *scratch;
    assert(ortb_allocate(loop->call, (uint64_t)end * 100, &scratch) == ORTB_OK);
    ortb_free(scratch);
    ortb_fail(loop->call, ORTB_FAILED, "any task may fail");
    _Atomic int64_t nested = 0;
    ortb_parallel_for(loop->call, count_items, (void *)&nested, 5, 2);
    assert(nested == 5);
}

static void *call_repeatedly(void *session) {
    OrtbCall *call = ortb_call_open(session, NULL);
    for (int64_t round = 0; round < ROUNDS; round++) {
        int64_t count = round * 7 % 400, total = 0;
        OrtbValue *tensor;
        assert(ortb_tensor_new(call, ORTB_INT32, 1, &count, ORTB_ON_HOST, &tensor) == ORTB_OK);
        Loop loop = {.call = call, .cells = tensor->data, .grain = 1 + round % 50};
        for (int64_t i = 0; i < count; i++)
            loop.cells[i] = 0;
        uint64_t start = ortb_profile_clock(call);
        ortb_parallel_for(call, visit, &loop, count, loop.grain);
        ortb_profile_node(call, "node", "Op", start);
        for (int64_t i = 0; i < count; i++)
            assert(loop.cells[i] == 1);
        for (int worker = 0; worker < THREADS; worker++)
            total += loop.by_worker[worker];
        assert(total == count);
        ortb_value_release(tensor);
        if (round % 100 == 0)
            usleep(300); /* lets the workers fall asleep */
    }
    ortb_call_close(call);
    return NULL;
}

int main(void) {
    for (int i = 0; i < SESSIONS; i++) {
        OrtbSession *session = ortb_session_new(THREADS, i % 2 ? 100000 : 0, ORTB_LOG_FATAL, "");
        ortb_profile_start(session);
        pthread_t callers[CALLERS];
        for (int c = 0; c <= i % CALLERS; c++)
            assert(pthread_create(&callers[c], NULL, call_repeatedly, session) == 0);
        ortb_session_trim(session);
        for (int c = 0; c <= i % CALLERS; c++)
            pthread_join(callers[c], NULL);
        assert(ortb_session_usage(session).live_blocks == 0);
        ortb_session_release(session);
    }
    puts("every item was done once");
}
