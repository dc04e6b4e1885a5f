"""Optimisation profiles: the ranges of input shapes that an engine is built for."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from ort_bridge import Graph, Value
from ort_bridge.errors import InvalidArgument

Sizes: TypeAlias = tuple[int, ...]
"""An input's shape; or its contents, if the engine reads it as a shape."""
Range: TypeAlias = tuple[Sizes, ...]
"""The least, the best and the greatest."""
Profile: TypeAlias = tuple[Range, ...]
"""A range for each input."""

_OPTIONS = ("trt_profile_min_shapes", "trt_profile_opt_shapes", "trt_profile_max_shapes")
_ENTRY = re.compile(r"\s*(.+):(\d+(?:x\d+)*)\s*")


def exactly(seen: Sequence[Sizes]) -> Profile:
    return tuple((sizes, sizes, sizes) for sizes in seen)


def covers(profile: Profile, seen: Sequence[Sizes]) -> bool:
    return all(
        low <= size <= high
        for (least, _, greatest), sizes in zip(profile, seen, strict=True)
        for low, size, high in zip(least, sizes, greatest, strict=True)
    )


def includes(outer: Profile, inner: Profile) -> bool:
    return all(covers(outer, [each[end] for each in inner]) for end in (0, 2))


def widenings(profile: Profile | None, seen: Sequence[Sizes]) -> list[Profile]:
    """Profiles that cover `seen`, the roomiest first. A model may not allow the roomier ones."""
    if profile is None:
        return [exactly(seen)]
    least, greatest = ([each[end] for each in profile] for end in (0, 2))
    candidates = [
        tuple(
            zip(_beyond(least, seen, -1, room), seen, _beyond(greatest, seen, 1, room), strict=True)
        )
        for room in (True, False)
    ]
    return list(dict.fromkeys([*candidates, exactly(seen)]))


def _beyond(bounds: Sequence[Sizes], seen: Sequence[Sizes], sign: int, room: bool) -> list[Sizes]:
    """Move the bounds that `seen` has passed, up or down as `sign` says.

    With `room` they go on in the same direction, until one has doubled or halved, so that a growing
    sequence needs few engines. Going in a straight line keeps relations such as mask = past + 1.
    """
    pairs = [list(zip(*each, strict=True)) for each in zip(bounds, seen, strict=True)]
    passed = [(old, new) for each in pairs for old, new in each if sign * (new - old) > 0]
    reach = [max(new, 0) // (1 if sign > 0 else 2) // abs(new - old) for old, new in passed]
    steps = min(reach, default=0) if room else 0
    return [
        tuple(new + steps * (new - old) if (old, new) in passed else old for old, new in each)
        for each in pairs
    ]


class GivenProfiles:
    """The ranges in the options. A name that is given several times gets one range for them all."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._by_name: dict[str, Range] = {}
        self._by_symbol: dict[object, Sizes] = {}
        self._bound = False
        columns = [_parse(option, options[option]) for option in _OPTIONS]
        for name in {name for column in columns for name in column}:
            least, best, greatest = lists = [column.get(name, []) for column in columns]
            if not all(lists) or len({len(sizes) for each in lists for sizes in each}) > 1:
                raise InvalidArgument(f"{', '.join(_OPTIONS)} must each give {name!r}, at one rank")
            low = tuple(map(min, zip(*least, strict=True)))
            high = tuple(map(max, zip(*greatest, strict=True)))
            self._by_name[name] = low, best[0], high
            if not covers((self._by_name[name],), best[:1]):
                raise InvalidArgument(f"for {name!r}, {_OPTIONS[1]} is not between min and max")

    def bind(self, graph: Graph) -> None:
        """Learn the ranges of the model's symbols, for the partitions that start inside it."""
        if self._bound:
            return  # later graphs are bodies
        self._bound = True
        values = {v.name: v for v in [*graph.producers(), *graph.inputs]}
        for name, given in self._by_name.items():
            if name not in values:
                known = ", ".join(repr(value.name) for value in graph.inputs)
                raise InvalidArgument(f"{_OPTIONS[0]} names {name!r}; the model's inputs: {known}")
            if values[name].rank == len(given[0]):
                dims = zip(values[name].shape or (), zip(*given, strict=True), strict=True)
                self._by_symbol.update((dim, sizes) for dim, sizes in dims if isinstance(dim, str))

    def profile(self, inputs: Sequence[Value], shape_inputs: Sequence[int]) -> Profile | None:
        """A profile for these inputs, if the options and the model leave no size open."""
        ranges = []
        for index, value in enumerate(inputs):
            given = self._by_name.get(value.name)
            if given and not _fits(value, given, index in shape_inputs):
                raise InvalidArgument(
                    f"the trt_profile options give {value.name!r} the shapes {given}, but the "
                    f"model declares {value.shape}"
                )
            if given is None:
                shape = value.shape or ()
                dims = [(d, d, d) if isinstance(d, int) else self._by_symbol.get(d) for d in shape]
                if index in shape_inputs or None in dims:
                    return None
                given = tuple(tuple(dim[end] for dim in dims if dim) for end in range(3))
            ranges.append(given)
        return tuple(ranges)


def _fits(value: Value, given: Range, is_shape: bool) -> bool:
    if is_shape:
        return (value.shape or (1,)) == (len(given[0]),)
    return value.rank == len(given[0]) and all(
        not isinstance(dim, int) or dim == low == high
        for dim, low, _, high in zip(value.shape or (), *given, strict=True)
    )


def _parse(option: str, text: str) -> dict[str, list[Sizes]]:
    shapes: dict[str, list[Sizes]] = {}
    for entry in filter(str.strip, text.split(",")):
        found = _ENTRY.fullmatch(entry)
        sizes = tuple(map(int, found[2].split("x"))) if found else ()
        if not found or max(sizes) >= 2**63:
            raise InvalidArgument(f"{option} holds {entry!r}; expected a form like a:1x8,b:1x8")
        shapes.setdefault(found[1], []).append(sizes)
    return shapes
