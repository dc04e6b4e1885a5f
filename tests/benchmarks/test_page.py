"""Recording a report rewrites the performance page's figures, and nothing else of it."""

import re
from xml.etree import ElementTree

from tests.benchmarks import page
from tests.benchmarks.sections import Report


def test_recording_replaces_every_figure_and_keeps_the_text(tmp_path):
    def prose(text):
        return re.sub(r"<!-- figures.*?<!-- end -->", "", text, flags=re.DOTALL)

    original, copy = page.PAGE.read_text(encoding="utf-8"), tmp_path / page.PAGE.name
    copy.write_text(original, encoding="utf-8")
    names = ["speed", "control", "costs", "isolation", "scaling", "targets"]
    for figure in ("1.11", "0.22"):
        tables = {name: [["What", "Ratio"], [name, figure]] for name in names}
        bars = [("A & B", 2, {"onnxruntime": float(figure)})]
        page.record(Report(tables, {"onnxruntime": "1.0"}, bars), copy)

    text = copy.read_text(encoding="utf-8")
    assert prose(text) == prose(original) and "1.11 |" not in text
    assert all(f"| {name} | 0.22 |" in text for name in names)
    assert {"A & B", "0.22"} <= set(
        ElementTree.parse(copy.with_suffix(".svg")).getroot().itertext()
    )
