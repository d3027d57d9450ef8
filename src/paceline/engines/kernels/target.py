"""The tile shapes that suit the instruction set Numba compiles for."""

import os
import platform
from typing import NamedTuple

from numba.core import codegen, config


class Target(NamedTuple):
    """Tile sizes for one instruction set. A tile's sums fill all but a few vector registers."""

    name: str
    lanes: int  # floats in a vector
    product_height: int  # how many of a layer's outputs a tile of a matrix product covers
    product_vectors: int  # how many vectors of rows that tile covers
    outer_height: int  # a tile of the weights' gradient covers this many outputs by four inputs


TARGETS = {
    target.name: target
    for target in (
        Target("avx512", lanes=16, product_height=8, product_vectors=2, outer_height=4),
        Target("avx2", lanes=8, product_height=6, product_vectors=2, outer_height=3),
        Target("neon", lanes=4, product_height=6, product_vectors=4, outer_height=4),
        Target("generic", lanes=4, product_height=4, product_vectors=2, outer_height=2),
    )
}


def target_for(features: str, machine: str = "") -> Target:
    """Choose from LLVM's list of features, such as "+avx2,-avx512f", and the architecture."""
    if machine.lower() in ("arm64", "aarch64"):  # these have NEON even if LLVM lists nothing
        return TARGETS["neon"]
    enabled = features.split(",")
    for feature, name in (("+avx512f", "avx512"), ("+avx2", "avx2"), ("+neon", "neon")):
        if feature in enabled:
            return TARGETS[name]
    return TARGETS["generic"]


def _compiled_features() -> str:
    chosen: str | None = getattr(config, "CPU_FEATURES", None)
    return codegen.get_host_cpu_features() if chosen is None else chosen


# LLVM splits vectors that are too wide for the host, so tests can run any shape anywhere.
_FORCED = TARGETS.get(os.environ.get("PACELINE_TILES", ""))
TARGET = _FORCED or target_for(_compiled_features(), platform.machine())

# Rows go through the whole network this many at a time, so that a layer's activations stay in
# the first-level cache. Not a power of two, which would map them all to the same cache sets.
BLOCK_ROWS = 96
# A block's rows are padded to a multiple of the product tile's width.
STRIP = TARGET.lanes * TARGET.product_vectors
