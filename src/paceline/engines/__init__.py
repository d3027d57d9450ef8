"""The arithmetic, in two engines with one interface. PyTorch is imported only if it is used."""

from paceline.blueprint import Blueprint
from paceline.config import Options
from paceline.engines.base import Engine, Loss, Network
from paceline.engines.fused import FusedEngine, FusedNetwork
from paceline.errors import require


def make_network(blueprint: Blueprint, engine: str, device: str = "cpu") -> Network:
    if engine == "fused":
        return FusedNetwork(blueprint)
    require("torch", "torch", f"The model {blueprint.model!r} on the torch engine")
    from paceline.engines.torch import TorchNetwork

    return TorchNetwork(blueprint, device)


def check_device(name: str) -> None:
    if name != "cpu":
        require("torch", "torch", f"The device {name!r}")
        from paceline.engines.torch.model import find_device

        find_device(name)


def memory_size(blueprint: Blueprint) -> int:
    """How many numbers of recurrent state the blueprint's model keeps for each row."""
    if blueprint.model in ("mlp", "cnn"):
        return 0
    from paceline.engines.torch import build_model

    return build_model(blueprint, seed=0).memory_size


def make_engine(blueprint: Blueprint, options: Options, loss: Loss, seed: int) -> Engine:
    if options.engine == "fused":
        return FusedEngine(blueprint, options, loss.fused_objective() == "clipped", seed)
    from paceline.engines.torch import TorchEngine

    return TorchEngine(blueprint, options, loss, seed)
