"""What a model may ask for. Each limit is far above what real models use."""

from ort_bridge.errors import InvalidGraph

RANK = 32
BODY_DEPTH = 30
"""Of If, Loop and Scan inside one another. Protobuf itself reads little more."""
CALL_DEPTH = 64
"""Of model-local functions that call one another."""
EXPANDED_NODES = 1_000_000
"""How many nodes the inlining of functions may make."""
DENSE_BYTES = 4 << 30
"""How much memory all of a model's sparse tensors may take once they are dense."""


def check_rank(rank: int) -> None:
    if rank > RANK:
        raise InvalidGraph(f"rank {rank} is above the limit of {RANK}")
