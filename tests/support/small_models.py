"""Models of a few nodes, from ONNX's text syntax."""

import onnx.parser


def parse(graph, opset=21, **domains):
    imports = ", ".join(f'"{name}": {version}' for name, version in {"": opset, **domains}.items())
    return onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> {graph}")
