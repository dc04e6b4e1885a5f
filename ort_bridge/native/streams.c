/* Copies between host and devices, and the waiting that they need and no more.
 *
 * A run waits for a stream when the host is about to read what it downloads, when another stream
 * is about to read what it computes, and once at the end.
 */
#include <stdlib.h>
#include <string.h>

#include "internal.h"

/* Work on the stream of `live` that nobody has waited for yet. */
struct Pending {
    OrtbLive *live;
    OrtbValue *held; /* memory that the work uses and that the stream does not own; may be NULL */
    bool download;
    Pending *next;
};

static bool same_device(const OrtbLive *a, const OrtbLive *b) {
    return a == b || (a && b && a->instance.device_id == b->instance.device_id &&
                      strcmp(a->instance.device_kind, b->instance.device_kind) == 0);
}

static bool same_stream(const OrtbLive *a, const OrtbLive *b) {
    return same_device(a, b) && a->instance.stream == b->instance.stream;
}

static bool is_busy(const Run *run, const OrtbLive *live) {
    for (const Pending *entry = run->pending; entry; entry = entry->next)
        if (same_stream(entry->live, live))
            return true;
    return false;
}

static OrtbStatus add_pending(Run *run, OrtbLive *live, OrtbValue *held, bool download) {
    Pending *entry = malloc(sizeof *entry);
    if (!entry)
        return ortb_fail(&(OrtbCall){run, live}, ORTB_OUT_OF_MEMORY, "out of memory");
    *entry = (Pending){ortb_live_retain(live), ortb_value_retain(held), download, run->pending};
    run->pending = entry;
    return ORTB_OK;
}

OrtbStatus ortb_mark_busy(Run *run, OrtbLive *live) {
    return is_busy(run, live) ? ORTB_OK : add_pending(run, live, NULL, false);
}

static OrtbStatus wait_for(Run *run, OrtbLive *live) {
    if (!is_busy(run, live))
        return ORTB_OK;
    ortb_live_retain(live);
    OrtbStatus status =
        live->table->device_synchronize(live->instance.state, &(OrtbCall){run, live});
    for (Pending **link = &run->pending; *link;) {
        Pending *entry = *link;
        if (!same_stream(entry->live, live)) {
            link = &entry->next;
            continue;
        }
        *link = entry->next;
        ortb_value_release(entry->held);
        ortb_live_release(entry->live);
        free(entry);
    }
    ortb_live_release(live);
    return status;
}

OrtbStatus ortb_finish_downloads(Run *run) {
    for (Pending *entry = run->pending; entry;) {
        if (entry->download) {
            TRY(wait_for(run, entry->live));
            entry = run->pending;
        } else {
            entry = entry->next;
        }
    }
    return ORTB_OK;
}

OrtbStatus ortb_before_work(Run *run, OrtbLive *live, OrtbValue *const *inputs, int32_t count) {
    TRY(ortb_finish_downloads(run));
    if (!live->instance.device_kind)
        return ORTB_OK;
    for (int32_t i = 0; i < count; i++) {
        OrtbLive *owner = inputs[i] ? ortb_value_owner(inputs[i]) : NULL;
        if (owner && !same_stream(owner, live)) {
            TRY(wait_for(run, owner));
            /* Its owner reuses freed memory in the order of its own stream, not of this one. */
            TRY(add_pending(run, live, inputs[i], false));
        }
    }
    return ORTB_OK;
}

static OrtbStatus queue_copy(Run *run, OrtbLive *live, OrtbValue *source, OrtbValue **out_copy) {
    bool download = source->place == ORTB_ON_DEVICE;
    OrtbCall call = {run, live};
    OrtbValue *copy;
    TRY(ortb_tensor_new(&call, source->dtype, source->rank, source->shape,
                        download ? ORTB_ON_HOST : ORTB_ON_DEVICE, &copy));
    OrtbStatus status = ORTB_OK;
    if (source->size > 0) {
        status = add_pending(run, live, download ? copy : source, download);
        if (status == ORTB_OK)
            status = live->table->device_copy(live->instance.state, &call, copy->data, source->data,
                                              source->size,
                                              download ? ORTB_DEVICE_TO_HOST : ORTB_HOST_TO_DEVICE);
    }
    if (status == ORTB_OK)
        *out_copy = copy;
    else
        ortb_value_release(copy);
    return status;
}

OrtbStatus ortb_queue_move(Run *run, OrtbValue *value, OrtbLive *target, OrtbValue **out_value) {
    if (!value || value->kind != ORTB_KIND_TENSOR || value->dtype == ORTB_STRING ||
        same_device(ortb_value_owner(value), target)) {
        *out_value = ortb_value_retain(value);
        return ORTB_OK;
    }
    OrtbLive *owner = ortb_value_owner(value);
    if (!target)
        return queue_copy(run, owner, value, out_value);
    OrtbValue *on_host = NULL;
    TRY(ortb_queue_move(run, value, NULL, &on_host));
    OrtbStatus status = ortb_finish_downloads(run);
    if (status == ORTB_OK)
        status = queue_copy(run, target, on_host, out_value);
    ortb_value_release(on_host);
    return status;
}

OrtbStatus ortb_value_move(OrtbCall *call, OrtbValue *value, OrtbPlace place,
                           OrtbValue **out_value) {
    Run *run = call->run;
    OrtbLive *device = call->live && call->live->instance.device_kind ? call->live : NULL;
    if (place == ORTB_ON_DEVICE && !device)
        return ortb_fail(call, ORTB_FAILED, "the provider has no device to move a value to");
    OrtbValue *moved;
    TRY(ortb_queue_move(run, value, place == ORTB_ON_DEVICE ? device : NULL, &moved));
    OrtbStatus status =
        device ? ortb_before_work(run, device, &moved, 1) : ortb_finish_downloads(run);
    if (status == ORTB_OK)
        *out_value = moved;
    else
        ortb_value_release(moved);
    return status;
}

OrtbStatus ortb_settle(Run *run, OrtbStatus status) {
    while (run->pending) {
        if (status == ORTB_OK) {
            status = wait_for(run, run->pending->live);
            continue;
        }
        /* The first failure is the one to report. */
        char *first = run->message;
        run->message = NULL;
        wait_for(run, run->pending->live);
        free(run->message);
        run->message = first;
    }
    return status;
}
