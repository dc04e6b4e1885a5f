"""A model's inputs on the command line: read from files, or seeded random ones."""

from __future__ import annotations

import re
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click
import numpy as np

from ort_bridge import dtypes
from ort_bridge.dtypes import Array
from ort_core import NodeArg
from ort_core.cli._common import split_pair
from ort_core.errors import InvalidArgument

_Command = TypeVar("_Command", bound=Callable[..., Any])
_DTYPES = {f"tensor({name})": dtype for dtype, name in dtypes.ONNX_NAMES.items()}


def _parse_sizes(context: object, parameter: object, texts: Sequence[str]) -> dict[str, list[int]]:
    sizes = {}
    for name, value in map(split_pair, texts):
        if not re.fullmatch(r"\d+([x,]\d+)*", value):
            raise click.BadParameter(
                f"{value!r} is not a size such as 128, or a shape such as 1x128"
            )
        sizes[name] = [int(size) for size in re.split("[x,]", value)]
    return sizes


def input_options(command: _Command) -> _Command:
    """Adds the parameters `files`, `sizes` and `seed`, which `make_feeds` takes."""
    options = [
        click.option(
            "-i",
            "--input",
            "files",
            multiple=True,
            metavar="[NAME=]FILE",
            help="A .npy file for one input, or a .npz file with several. The rest are random.",
        ),
        click.option(
            "-s",
            "--shape",
            "sizes",
            multiple=True,
            metavar="NAME=SIZES",
            callback=_parse_sizes,
            help="For random inputs: a dimension's size (batch=8) or an input's shape (x=1x128). "
            "Other free dimensions are 1.",
        ),
        click.option("--seed", type=click.IntRange(0), default=0, help="For random inputs."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def _read(path: Path) -> Array | dict[str, Array]:
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            return dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InvalidArgument(
            f"{path} is not a whole .npy or .npz file of numbers or fixed-width strings. "
            "Write it with numpy.save or numpy.savez."
        ) from error


def read_inputs(inputs: Sequence[NodeArg], files: Sequence[str]) -> dict[str, Any]:
    names = [item.name for item in inputs]
    feeds: dict[str, Any] = {}
    for text in files:
        # Both a name and a path may hold "=".
        name = max((n for n in names if text.startswith(f"{n}=")), key=len, default=None)
        if name is None and "=" in text and not Path(text).exists():
            name = split_pair(text)[0]  # the session says whether it may be fed
        loaded = _read(Path(text if name is None else text[len(name) + 1 :]))
        if isinstance(loaded, dict) and name is None:
            feeds.update(loaded)
        elif isinstance(loaded, dict):
            if name not in loaded and len(loaded) != 1:
                raise InvalidArgument(f"{text}: the file holds {list(loaded)}, and no {name!r}")
            feeds[str(name)] = loaded.get(str(name), next(iter(loaded.values())))
        elif name is None and len(names) != 1:
            raise InvalidArgument(f"say which of {names} {text} is for, as in NAME={text}")
        else:
            feeds[names[0] if name is None else name] = loaded
    return feeds


def _random(item: NodeArg, shape: Sequence[int], generator: np.random.Generator) -> Array:
    dtype = _DTYPES.get(item.type)
    if dtype is None:
        raise InvalidArgument(f"input {item.name!r} is {item.type}; only tensors can be random")
    if dtype == dtypes.STRING:
        return np.asarray(generator.choice(["red", "green", "blue"], shape), dtype=object)
    if dtype.kind in "biu":
        # 0 and 1 are valid as tokens, masks and indices alike.
        return np.asarray(generator.integers(0, 2, shape)).astype(dtype)
    return np.asarray(generator.standard_normal(shape)).astype(dtype)


def make_feeds(
    inputs: Sequence[NodeArg], files: Sequence[str], sizes: Mapping[str, list[int]], seed: int
) -> dict[str, Any]:
    """What the files hold, and random values of matching sizes for the other inputs."""
    feeds = read_inputs(inputs, files)
    names = [item.name for item in inputs]
    symbols = {dim for item in inputs for dim in item.shape if isinstance(dim, str)}
    for name, given in sizes.items():
        if name not in names and (name not in symbols or len(given) != 1):
            raise InvalidArgument(
                f"--shape {name} is neither the shape of an input {names} "
                f"nor the size of a free dimension {sorted(symbols)}"
            )
    known: dict[object, int] = {}
    for item in inputs:
        shape = np.shape(feeds[item.name]) if item.name in feeds else sizes.get(item.name, ())
        known.update(pair for pair in zip(item.shape, shape, strict=False) if pair[0] in symbols)
    known.update((name, given[0]) for name, given in sizes.items() if name in symbols)
    generator = np.random.default_rng(seed)
    for item in inputs:
        if item.name not in feeds:
            dims = [dim if isinstance(dim, int) else known.get(dim, 1) for dim in item.shape]
            feeds[item.name] = _random(item, sizes.get(item.name, dims), generator)
    return feeds
