"""The one pluggy hook. It is called once for each provider, after its ABI has been checked."""

from __future__ import annotations

import pluggy

PROJECT = "ort_core"
hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)


@hookspec(firstresult=True)
def ortb_provider_entry(host: int) -> int | None:
    """Given the address of the `OrtbProviderHost`, return that of the `OrtbProvider`, or 0."""
