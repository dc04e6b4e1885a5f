/* Copies between host and devices, and the waiting that they need and no more.
 *
 * A run waits for a stream when the host is about to read what it downloads, when another stream
 * is about to read what it computes, and once at the end.
 */
#include <stdlib.h>
#include <string.h>

#include "internal.h"

/* A Loop that only ever uploads would otherwise hold every iteration's source until it ends. */
enum { MAX_PENDING = 1024 };

/* Work on the stream of `live` that nobody has waited for yet. */
struct Pending {
    OrtbLive *live;
    OrtbValue *held; /* memory that the work uses and that the stream does not own; may be NULL */
    bool download;
    Pending *next;
};

bool ortb_same_device(const OrtbLive *a, const OrtbLive *b) {
    return a == b || (a && b && a->instance.device_id == b->instance.device_id &&
                      strcmp(a->instance.device_kind, b->instance.device_kind) == 0);
}

static bool same_stream(const OrtbLive *a, const OrtbLive *b) {
    return ortb_same_device(a, b) && a->instance.stream == b->instance.stream;
}

/* Whether the value lies on a device, in memory that another stream than `live`'s gives out. */
static bool is_foreign(const OrtbValue *value, const OrtbLive *live) {
    const OrtbLive *owner = value ? ortb_value_owner(value) : NULL;
    return owner && !same_stream(owner, live);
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

/* Adds to a device function's message whose function it was. */
static OrtbStatus blame(OrtbCall *call, OrtbStatus status, const char *doing) {
    if (status == ORTB_OK)
        return status;
    const char *message = ortb_error_message(call);
    return ortb_failf(call, status, "%s [%s, %s]", *message ? message : "no message",
                      call->live->name, doing);
}

static OrtbStatus wait_for(Run *run, OrtbLive *live) {
    if (!is_busy(run, live))
        return ORTB_OK;
    OrtbCall call = {run, ortb_live_retain(live)};
    OrtbStatus status = blame(&call, live->table->device_synchronize(live->instance.state, &call),
                              "waiting for its device");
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
    int seen = 0;
    for (Pending *entry = run->pending; entry;) {
        if (entry->download || ++seen > MAX_PENDING) {
            TRY(wait_for(run, entry->live));
            entry = run->pending;
            seen = 0;
        } else {
            entry = entry->next;
        }
    }
    return ORTB_OK;
}

OrtbStatus ortb_before_work(Run *run, OrtbLive *live, OrtbValue *const *inputs, int32_t count) {
    TRY(ortb_finish_downloads(run));
    for (int32_t i = 0; live->instance.device_kind && i < count; i++)
        if (is_foreign(inputs[i], live))
            TRY(wait_for(run, ortb_value_owner(inputs[i])));
    return ORTB_OK;
}

OrtbStatus ortb_after_work(Run *run, OrtbLive *live, OrtbValue *const *inputs, int32_t count) {
    /* An input's owner reuses freed memory in the order of its own stream, not of this one. */
    for (int32_t i = 0; i < count; i++)
        if (is_foreign(inputs[i], live))
            TRY(add_pending(run, live, inputs[i], false));
    return ortb_mark_busy(run, live);
}

static OrtbStatus queue_copy(Run *run, OrtbLive *live, OrtbValue *source, OrtbDirection direction,
                             OrtbValue **out_copy) {
    bool download = direction == ORTB_DEVICE_TO_HOST;
    const char *doing = download ? "copying from its device" : "copying to its device";
    OrtbCall call = {run, live};
    OrtbValue *copy;
    TRY(blame(&call,
              ortb_tensor_new(&call, source->dtype, source->rank, source->shape,
                              download ? ORTB_ON_HOST : ORTB_ON_DEVICE, &copy),
              doing));
    OrtbStatus status = ORTB_OK;
    if (source->size > 0) {
        status = add_pending(run, live, download ? copy : source, download);
        if (status == ORTB_OK)
            status = live->table->device_copy(live->instance.state, &call, copy->data, source->data,
                                              source->size, direction);
    }
    if (status == ORTB_OK)
        *out_copy = copy;
    else
        ortb_value_release(copy);
    return blame(&call, status, doing);
}

/* With `remember`, the value's elements must stay as they are for as long as anyone holds it. */
static OrtbStatus move(Run *run, OrtbValue *value, OrtbLive *target, bool remember,
                       OrtbValue **out_value) {
    if (!value || value->kind != ORTB_KIND_TENSOR || value->dtype == ORTB_STRING ||
        ortb_same_device(ortb_value_owner(value), target)) {
        *out_value = ortb_value_retain(value);
        return ORTB_OK;
    }
    if (remember && (*out_value = ortb_value_retain(ortb_replica_find(run, value, target))))
        return ORTB_OK;
    if (target) {
        OrtbValue *on_host = NULL;
        TRY(move(run, value, NULL, remember, &on_host));
        OrtbStatus status = ortb_finish_downloads(run);
        if (status == ORTB_OK)
            status = queue_copy(run, target, on_host, ORTB_HOST_TO_DEVICE, out_value);
        ortb_value_release(on_host);
        TRY(status);
    } else {
        TRY(queue_copy(run, ortb_value_owner(value), value, ORTB_DEVICE_TO_HOST, out_value));
    }
    if (remember)
        ortb_replica_add(run, value, *out_value);
    return ORTB_OK;
}

OrtbStatus ortb_queue_move(Run *run, OrtbValue *value, OrtbLive *target, OrtbValue **out_value) {
    return move(run, value, target, true, out_value);
}

OrtbStatus ortb_make_own(Run *run, OrtbLive *live, OrtbValue **value) {
    if (!is_foreign(*value, live))
        return ORTB_OK;
    OrtbValue *copy = NULL;
    TRY(queue_copy(run, live, *value, ORTB_DEVICE_TO_DEVICE, &copy));
    ortb_value_release(*value);
    *value = copy;
    return ORTB_OK;
}

OrtbStatus ortb_value_move(OrtbCall *call, OrtbValue *value, OrtbPlace place,
                           OrtbValue **out_value) {
    Run *run = call->run;
    OrtbLive *device = call->live && call->live->instance.device_kind ? call->live : NULL;
    if (place == ORTB_ON_DEVICE && !device)
        return ortb_fail(call, ORTB_FAILED, "the provider has no device to move a value to");
    OrtbValue *moved = NULL;
    /* Not remembered: a provider may fill a tensor of its own anew, and move it again. */
    TRY(move(run, value, place == ORTB_ON_DEVICE ? device : NULL, false, &moved));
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
    ortb_replicas_forget(run, true);
    return status;
}
