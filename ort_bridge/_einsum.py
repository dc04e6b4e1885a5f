"""Reads an Einsum's equation, and chooses the order of its products from the sizes."""

from __future__ import annotations

import math
import string
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from itertools import combinations
from typing import NamedTuple, TypeAlias

_MOST_SEARCHED = 8
"""Finding the best order takes 3^n steps. More operands are first joined greedily."""

Labels: TypeAlias = tuple[str, ...]


class Product(NamedTuple):
    """Of two operands, by number. The result gets the next number."""

    left: int
    right: int
    labels: frozenset[str]

    def roles(self, left: Labels, right: Labels) -> tuple[Labels, Labels, Labels, Labels]:
        """The labels of the batch, the rows, the sum and the columns, as a product of matrices."""
        return (
            tuple(label for label in left if label in right and label in self.labels),
            tuple(label for label in left if label not in right),
            tuple(label for label in left if label not in self.labels),
            tuple(label for label in right if label not in left),
        )


class Order(NamedTuple):
    inputs: list[Labels]
    """For each operand, a label for each axis that is longer than 1."""
    needed: list[Labels]
    """The distinct ones that the output or another operand has too."""
    products: list[Product]
    output: Labels
    sizes: dict[str, int]


def _spell(term: str, rank: int) -> Labels:
    """The axes under an ellipsis are numbered from the last, as they broadcast."""
    before, dots, after = term.partition("...")
    extra = rank - len(before + after)
    if extra < 0 or (extra and not dots) or set(before + after) - set(string.ascii_letters):
        raise ValueError(f"the term {term!r} does not label {rank} axes")
    return (*before, *map(str, reversed(range(extra))), *after)


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[Labels], Labels]:
    left, arrow, right = equation.partition("->")
    if left.count(",") + 1 != len(ranks):
        raise ValueError(f"the equation {equation!r} is not for {len(ranks)} inputs")
    terms = list(map(_spell, left.split(","), ranks))
    counts = Counter(label for term in terms for label in term)
    if not arrow:
        right = "..." + "".join(sorted(c for c, n in counts.items() if n == 1 and c.isalpha()))
    unnamed = sum(map(str.isdigit, counts)) if "..." in right else 0
    output = _spell(right, len(right.replace("...", "")) + unnamed)
    if len(set(output)) < len(output) or not counts.keys() >= set(output):
        raise ValueError(f"the output of {equation!r} repeats a label, or has one of its own")
    return terms, output


def _products(terms: Iterable[Labels], output: Labels, sizes: Mapping[str, int]) -> list[Product]:
    live = {number: frozenset(term) for number, term in enumerate(terms)}
    count, products = len(live), list[Product]()

    def volume(labels: Iterable[str]) -> int:
        return math.prod(sizes[label] for label in labels)

    def add(left: int, right: int, labels: frozenset[str]) -> int:
        products.append(Product(left, right, labels))
        return count + len(products) - 1

    while len(live) > _MOST_SEARCHED:
        uses = Counter(label for term in (*live.values(), output) for label in term)
        choices = []
        for (i, a), (j, b) in combinations(live.items(), 2):
            kept = frozenset(c for c in a | b if uses[c] > (c in a) + (c in b))
            choices.append((volume(kept) - volume(a) - volume(b), volume(a | b), i, j, kept))
        *_, i, j, kept = min(choices)
        del live[i], live[j]
        live[add(i, j, kept)] = kept

    @cache
    def labels_of(group: frozenset[int]) -> frozenset[str]:
        outside = set(output).union(*(live[number] for number in live.keys() - group))
        return frozenset(label for number in group for label in live[number] if label in outside)

    def halves(group: frozenset[int]) -> Iterator[frozenset[int]]:
        others = sorted(group)[1:]
        return (frozenset(c) for n in range(len(others)) for c in combinations(others, n + 1))

    @cache
    def best(group: frozenset[int]) -> tuple[int, frozenset[int]]:
        """The fewest multiplications that join a group, and one side of the last product."""
        costs = (
            (best(a)[0] + best(group - a)[0] + volume(labels_of(a) | labels_of(group - a)), a)
            for a in halves(group)
        )
        return min(costs, key=lambda item: item[0], default=(0, group))

    def join(group: frozenset[int]) -> int:
        if len(group) == 1:
            return min(group)
        half = best(group)[1]
        return add(join(group - half), join(half), labels_of(group))

    join(frozenset(live))
    return products


@lru_cache(maxsize=256)
def order_of(equation: str, shapes: tuple[tuple[int, ...], ...]) -> Order:
    terms, output = _parse(equation, [len(shape) for shape in shapes])
    sizes: dict[str, int] = {}
    inputs = []
    for term, shape in zip(terms, shapes, strict=True):
        own: dict[str, int] = {}
        for label, size in zip(term, shape, strict=True):
            if own.setdefault(label, size) != size or len({size, sizes.get(label, 1), 1}) > 2:
                raise ValueError(f"shapes {[*map(list, shapes)]} do not fit {equation!r}")
            sizes[label] = max(size, sizes.get(label, 1))
        inputs.append(tuple(label for label in term if own[label] > 1))
    uses = Counter(label for term in (*inputs, output) for label in set(term))
    needed = [tuple(c for c in dict.fromkeys(term) if uses[c] > 1) for term in inputs]
    return Order(inputs, needed, _products(needed, output, sizes), output, sizes)
