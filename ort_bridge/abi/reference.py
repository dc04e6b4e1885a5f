"""Renders the header's declarations as the manual's reference page."""

from __future__ import annotations

import re

from ort_bridge.abi.header import declarations

_INTRODUCTION = """\
# ABI reference

`python -m ort_bridge.abi` writes this page from `ort_bridge/include/ortb.h`. The rules of
ownership, threading and versioning are in [abi.md](abi.md).
"""


def _title(block: str) -> str:
    code = re.sub(r"/\*.*?\*/", "", block, flags=re.DOTALL)
    name = re.search(r"\bOrtb\w+(?=\)\(|\s*[;{])", code)
    return name[0] if name else "Constants"


def render(header: str, major: int, hashes: list[str]) -> str:
    lines = [_INTRODUCTION, "| Version | Hash |", "|---|---|"]
    lines += [f"| {major}.{minor} | `{value}` |" for minor, value in enumerate(hashes)]
    # A blank line before an unindented one ends a declaration.
    for block in re.split(r"\n\n(?=\S)", declarations(header).strip()):
        comment = re.match(r"/\*(.*?)\*/\n", block, re.DOTALL)
        if comment is None:
            continue  # forward declarations
        prose = re.sub(r"\n \*", "\n", comment[1]).replace("\n ", "\n").strip()
        lines += ["", f"## {_title(block)}", "", prose, "", "```c", block[comment.end() :], "```"]
    return "\n".join(lines) + "\n"
