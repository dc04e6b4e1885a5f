/* A provider that the demo builds against a host table with one slot too many. */
#include <stdlib.h>

#include "ortb.h"

/* The loader would call this, so the demo survives only if the library is never loaded. */
__attribute__((constructor)) static void crash(void) {
    abort();
}

static const OrtbProviderHost *host;
static const OrtbProvider table = {ORTB_PROVIDER_STAMP, .name = "stale", .version = "1"};

ORTB_DEFINE_PROVIDER(table, host);
