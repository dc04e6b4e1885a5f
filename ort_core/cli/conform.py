"""`ort conform`."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import TextIO

import click

from ort_core.cli import _common

_REPORT_FILE = click.File("w", encoding="utf-8", lazy=False)


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[str, int, int], None]]:
    """A bar on a terminal; in a log, a line for each tenth."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    console = Console(stderr=True)
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
    hidden = not console.is_terminal
    with Progress(*columns, console=console, transient=True, disable=hidden) as bar:
        task = bar.add_task("preparing the cases", total=None)

        def show(operator: str, done: int, total: int) -> None:
            name = _common.printable(operator)
            bar.update(task, description=name, completed=done, total=total)
            if hidden and done % -(-total // 10) == 0:
                click.echo(f"[{done + 1}/{total}] {name}", err=True)

        yield show


@click.command()
@click.argument("provider", metavar="NAME[,OPTION=VALUE...]")
@click.option(
    "-o",
    "--operator",
    "operators",
    multiple=True,
    help="Test only this operator, or 'lifecycle'. May be repeated.",
)
@click.option(
    "--cases",
    multiple=True,
    type=click.Path(exists=True, file_okay=False),
    help="A folder of further cases, laid out as ONNX's test data is.",
)
@click.option("--skip", multiple=True, metavar="PATTERN", help="Leave out cases by name.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, 86400, min_open=True),
    default=60,
    show_default=True,
    help="Seconds after which a case has hung.",
)
@click.option("--report", type=_REPORT_FILE, help="Write every result to this file, as JSON.")
@click.option("--junit", type=_REPORT_FILE, help="Write JUnit XML to this file.")
@click.option("--matrix", type=_REPORT_FILE, help="Write a Markdown table of operators to it.")
@_common.json_option
def command(
    provider: str,
    operators: tuple[str, ...],
    cases: tuple[str, ...],
    skip: tuple[str, ...],
    timeout: float,
    report: TextIO | None,
    junit: TextIO | None,
    matrix: TextIO | None,
    as_json: bool,
) -> None:
    """Test a provider on everything that it claims, and on the ABI's rules.

    NAME is an installed provider, a library's path, or MODULE:ATTRIBUTE of a Python provider.
    The exit status is 0 if it conforms.

    \b
    ort conform acme
    ort conform acme,precision=high -o Relu -o lifecycle --junit conformance.xml
    """
    from ort_core.testing import conform

    with _progress() as progress:
        outcome = conform(
            *_common.parse_provider(provider),
            operators=operators,
            cases=cases,
            skip=skip,
            timeout=timeout,
            progress=progress,
        )
    if report:
        json.dump(outcome.to_json(), report, indent=2)
    if junit:
        junit.write(outcome.to_junit())
    if matrix:
        matrix.write(outcome.to_markdown())
    if as_json:
        _common.print_json(outcome.to_json())
    else:
        _common.print_table(
            ["Operator", "Passed", "Failed", "Declined", "Types passed"],
            [
                (r["operator"], r["passed"], r["failed"], r["declined"], " ".join(r["types"]))
                for r in outcome.support()
            ],
        )
        click.echo(f"\n{outcome}")
    raise SystemExit(0 if outcome.passed else 1)
