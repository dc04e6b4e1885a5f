"""What ONNX's operators make of shapes and attributes, for providers on any device to share.

Everything here raises `ValueError` for arguments that do not fit; `kernels.blame` adds the node.
"""
