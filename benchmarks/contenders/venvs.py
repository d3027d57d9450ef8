"""Installs each peer in a virtual environment of its own, since their pins conflict."""

import os
import sys
import venv
from pathlib import Path

from benchmarks import ROOT
from benchmarks.common.processes import run

TORCH = "torch==2.13.0"
JAX = ("jax==0.10.2", "flax==0.12.8", "optax==0.2.9")
# Every peer steps the same physics, whichever Gymnasium it accepts.
PHYSICS = ("box2d==2.3.10", "mujoco==4.2.0", "pygame-ce", "imageio")
ATARI = ("ale-py==0.12.1", "opencv-python-headless==5.1.0.95")

REQUIREMENTS = {
    "sb3": ("stable-baselines3==2.9.2", "gymnasium==1.4.0", TORCH, *PHYSICS, *ATARI),
    "sbx": ("sbx-rl==0.28.0", "gymnasium==1.4.0", *JAX, TORCH, *PHYSICS),
    # Rejax fails with gymnax 1.x.
    "rejax": ("rejax==0.1.3", "gymnax==0.0.9", *JAX),
    "rllib": ("ray[rllib]==2.61.0", TORCH, *PHYSICS),
    "rltools": ("rltools[mkl]==2.2.1", "gymnasium==1.4.0", *PHYSICS),  # and a C++ compiler
    "sample-factory": ("sample-factory==2.1.1", "gymnasium==0.29.1", TORCH, *PHYSICS),
    "d3rlpy": ("d3rlpy==2.8.1", TORCH, *PHYSICS),
}


def peer_python(peer: str) -> Path:
    """The interpreter that has `peer`, which is installed first if need be."""
    folder = ROOT / "benchmarks" / ".peers" / peer
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    # The receipt is written last, so an install that was cut short or is out of date is redone.
    receipt = folder / "installed.txt"
    wanted = "\n".join(REQUIREMENTS[peer])
    if python.exists() and receipt.exists() and receipt.read_text() == wanted:
        return python

    print(f"Installing {peer} in {folder}", file=sys.stderr)
    venv.create(folder, clear=True, symlinks=os.name != "nt", with_pip=True)
    run(python, "-m", "pip", "install", "--quiet", *REQUIREMENTS[peer])
    receipt.write_text(wanted)
    return python
