"""Where a run's time goes, by operator, from the session's profile."""

from __future__ import annotations

import json
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from ort_core.benchmark.process import Entrant, Process


@dataclass(frozen=True)
class OperatorTime:
    operator: str
    provider: str
    nodes: int
    seconds: float
    """In one call, on average."""
    share: float


def profile_operators(entrant: Entrant, calls: int) -> list[OperatorTime]:
    """The costliest first. It takes a session of its own, since profiling slows a run."""
    with tempfile.TemporaryDirectory() as folder, Process(entrant) as process:
        process.load(profile_prefix=Path(folder, "profile"))
        process.ask("time", calls=1 + calls)
        events = json.loads(Path(process.ask("end_profiling")).read_bytes())

    runs = sorted(event["ts"] for event in events if event.get("name") == "model_run")
    microseconds: Counter[tuple[str, str]] = Counter()
    names: dict[tuple[str, str], set[str]] = {}
    for event in events:
        if event.get("cat") == "Node" and event["ts"] >= runs[1]:  # the first call is cold
            key = event["args"]["op_name"], event["args"]["provider"]
            microseconds[key] += event["dur"]
            names.setdefault(key, set()).add(event["name"])
    total = microseconds.total() or 1
    return [
        OperatorTime(*key, len(names[key]), spent / 1e6 / calls, spent / total)
        for key, spent in microseconds.most_common()
    ]
