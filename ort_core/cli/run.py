"""`ort run`."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import click
import numpy as np

from ort_core.cli import _common
from ort_core.cli._tensors import input_options, make_feeds

_VALUES_SHOWN = 6


def _describe(name: str, declared: str, output: Any) -> dict[str, Any]:
    tensor = isinstance(output, np.ndarray)
    first = output.flat[:_VALUES_SHOWN] if tensor else (output or [])[:1]
    shape = list(output.shape) if tensor else [] if output is None else [len(output)]
    return {"name": name, "type": declared, "shape": shape, "first": [str(item) for item in first]}


@click.command()
@click.argument("model")
@input_options
@_common.providers_option
@_common.threads_option
@_common.json_option
def command(
    model: str,
    files: Sequence[str],
    sizes: dict[str, list[int]],
    seed: int,
    providers: Sequence[tuple[str, dict[str, str]]],
    threads: int,
    as_json: bool,
) -> None:
    """Run a model once, and show its outputs.

    \b
    ort run model.onnx --shape batch_size=8
    ort run model.onnx --input pixels=cat.npy --provider cuda
    """
    session = _common.open_session(model, providers, threads)
    feeds = make_feeds(session.get_inputs(), files, sizes, seed)
    start = time.perf_counter()
    results = session.run(None, feeds)
    milliseconds = (time.perf_counter() - start) * 1000
    outputs = [
        _describe(item.name, item.type, result)
        for item, result in zip(session.get_outputs(), results, strict=True)
    ]
    if as_json:
        used = session.get_providers()
        _common.print_json({"providers": used, "milliseconds": milliseconds, "outputs": outputs})
        return
    _common.print_table(
        ["Output", "Type", "Shape", "First values"],
        [(o["name"], o["type"], o["shape"], " ".join(o["first"])) for o in outputs],
    )
    click.echo(f"{milliseconds:.3g} ms on {', '.join(session.get_providers())}")
