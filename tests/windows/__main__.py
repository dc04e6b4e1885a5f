"""`make test-windows`: builds the wheel for Windows, installs it under Wine, and tests it there."""

import collections
import sys
from xml.etree import ElementTree

import click

from tests.support.wheels import copy_source
from tests.windows import wine

CORE = ["tests/abi", "tests/bridge", "tests/cpu_plan", "tests/session", "tests/windows"]
"""What CI runs: the parts that lean most on the system and the compiler."""


def checkout():
    """A copy in which tests can read the source, but from which they cannot import it."""
    folder = copy_source(wine.FOLDER / "checkout")
    for package in "ort_bridge", "ort_core", "plugins/cpu/ort_provider_cpu":
        (folder / package / "__init__.py").unlink()
    return folder


def summarize(report):
    outcomes, reasons = collections.Counter(), collections.Counter()
    for case in ElementTree.parse(report).iter("testcase"):
        if (skipped := case.find("skipped")) is not None:
            outcomes["skipped"] += 1
            reason = skipped.get("message")
            # A whole file's reason is in the text, after its place.
            whole_file = reason == "collection skipped"
            reasons[skipped.text.partition("Skipped: ")[2][:-2] if whole_file else reason] += 1
        else:
            failed = any(child.tag in ("failure", "error") for child in case)
            outcomes["failed" if failed else "passed"] += 1
    counts = [f"{outcomes[name]} {name}" for name in ("passed", "failed", "skipped")]
    print(f"\nUnder Wine: {', '.join(counts)}")
    for reason, count in reasons.most_common():
        print(f"{count:6} skipped: {reason}")


@click.command(context_settings={"ignore_unknown_options": True})
@click.option("--core", is_flag=True, help="Only the tests that CI runs.")
@click.argument("arguments", metavar="[PYTEST'S ARGUMENTS]...", nargs=-1)
def main(core, arguments):
    """Run the quick tests on the wheel for Windows, under Wine."""
    wine.environment()  # a missing Wine is reported before the build
    python, report = wine.install_wheel(), wine.FOLDER / "report.xml"
    pytest = "-m", "pytest", "-q", "-n", "auto", "-m", "not full and not long", "--junitxml", report
    chosen = [*CORE, *arguments] if core else arguments or ["tests"]
    status, _ = wine.run(python, *pytest, *chosen, cwd=checkout())
    if report.exists():
        summarize(report)
    sys.exit(status)


if __name__ == "__main__":
    main()
