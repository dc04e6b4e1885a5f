"""What each feature needs of the GPU and of CUDA. Nothing is decided when the package is built."""

from __future__ import annotations

from typing import NamedTuple

OLDEST_CUDA = (13, 0)
"""Of both the driver and NVRTC."""
OLDEST_SM = 75


class Level(NamedTuple):
    sm: int
    cuda: tuple[int, int]
    """For a machine, the older of its driver's version and its NVRTC's."""

    def lacks(self, feature: str) -> str | None:
        """Why a machine of this level does not have a feature, or `None` if it does."""
        needed = FEATURES[feature]
        if self.sm < needed.sm:
            return f"{feature} needs SM {needed.sm}, and this GPU is SM {self.sm}"
        if self.cuda < needed.cuda:
            wanted, found = (".".join(map(str, level.cuda)) for level in (needed, self))
            return f"{feature} needs CUDA {wanted}, and this is CUDA {found}"
        return None


# The `__CUDA_ARCH__` conditions in kernels/ptx.cuh mirror these.
FEATURES = {
    "bfloat16": Level(80, (11, 0)),
    "tensor-core product": Level(80, (11, 0)),
    "tensor-core attention": Level(80, (11, 0)),
    "float8": Level(89, (12, 1)),
}
