"""Samplers that run the versions of a served policy without PyTorch."""

from collections.abc import Callable

from paceline.acting.sampler import Sampler
from paceline.data.model_spec import ModelSpec
from paceline.data.weights import Weights
from paceline.engines import make_network
from paceline.errors import require


def sampler_factory(
    spec: ModelSpec, graph: bytes, noise_exponent: float
) -> Callable[[Weights], Sampler]:
    """Each version gets a new Sampler, so that no thread acts while its weights are replaced."""
    if spec.fusable:
        return lambda weights: Sampler(spec, make_network(spec, "fused"), weights, noise_exponent)
    require("onnxruntime", "onnx", "Acting with a PyTorch model")
    from paceline.engines.onnx.runtime import OnnxNetwork, open_session

    session = open_session(graph)
    return lambda weights: Sampler(spec, OnnxNetwork(session), weights, noise_exponent)
