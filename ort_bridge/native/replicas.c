/* Remembers which values of a run are copies of one another, so that none is copied twice.
 *
 * The program's own moves are planned, but nothing can be planned for a body: its inputs arrive in
 * any memory, and a Loop hands it the same ones again and again.
 */
#include <stdlib.h>

#include "internal.h"

enum {
    MAX_MEMBERS = 4, /* the host and three devices */
    MAX_GROUPS = 256 /* a Loop's scan outputs stay alive, and must not pin device memory for ever */
};

/* The same elements in several memories. Holding them keeps anyone from overwriting them. */
struct Replicas {
    OrtbValue *members[MAX_MEMBERS];
    int count;
    Replicas *next;
};

/* The value's group, moved to the front so that the last is the one used longest ago. */
static Replicas *group_of(Run *run, const OrtbValue *value) {
    for (Replicas **link = &run->replicas; *link; link = &(*link)->next) {
        Replicas *group = *link;
        for (int i = 0; i < group->count; i++) {
            if (group->members[i] == value) {
                *link = group->next;
                group->next = run->replicas;
                return run->replicas = group;
            }
        }
    }
    return NULL;
}

OrtbValue *ortb_replica_find(Run *run, const OrtbValue *value, const OrtbLive *target) {
    Replicas *group = group_of(run, value);
    for (int i = 0; group && i < group->count; i++)
        if (ortb_same_device(ortb_value_owner(group->members[i]), target))
            return group->members[i];
    return NULL;
}

void ortb_replica_add(Run *run, OrtbValue *value, OrtbValue *copy) {
    Replicas *group = group_of(run, value);
    if (!group) {
        if (!(group = malloc(sizeof *group)))
            return; /* forgetting costs a copy, no more */
        *group = (Replicas){{ortb_value_retain(value)}, 1, run->replicas};
        run->replicas = group;
    }
    if (group->count < MAX_MEMBERS)
        group->members[group->count++] = ortb_value_retain(copy);
}

static bool is_in_use(const Replicas *group) {
    for (int i = 0; i < group->count; i++)
        if (ortb_value_references(group->members[i]) > 1)
            return true;
    return false;
}

void ortb_replicas_forget(Run *run, bool all) {
    int kept = 0;
    for (Replicas **link = &run->replicas; *link;) {
        Replicas *group = *link;
        if (!all && kept < MAX_GROUPS && is_in_use(group)) {
            kept++;
            link = &group->next;
            continue;
        }
        *link = group->next;
        for (int i = 0; i < group->count; i++)
            ortb_value_release(group->members[i]);
        free(group);
    }
}
