/* Picking elements in order, with a heap. */
#ifndef CPU_RANKING_H
#define CPU_RANKING_H

#include "step.h"

/* An integer that sorts as the float with these bits does. NaN is above all, and -0 equals 0. */
static inline int32_t float_key(int32_t bits) {
    int32_t size = bits & INT32_MAX;
    return size > 0x7f800000 ? INT32_MAX : bits < 0 ? -size : size;
}

typedef struct Ranked {
    int64_t key, index;
} Ranked;

static inline bool is_worse(Ranked a, Ranked b) {
    return (a.key < b.key) | ((a.key == b.key) & (a.index > b.index));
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

#endif
