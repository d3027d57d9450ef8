"""A policy as the tables that `paceline.h` reads. The record types here mirror its structs."""

import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline.acting.c.arrays import action_columns, action_mapping, context_parts, context_size
from paceline.data import layers as names
from paceline.data import model_spec
from paceline.data.model_spec import ModelSpec
from paceline.data.spaces.columns import Categories
from paceline.data.weights import Weights
from paceline.engines.base import Floats
from paceline.engines.ties import tie_weight
from paceline.errors import OptionError

FORMAT = 1  # PACELINE_FORMAT; raise both when a released layout changes
_MAGIC = int.from_bytes(b"PACL", "little")
_EXACT = 2**24  # floats hold whole numbers exactly up to here
_LARGEST, _LARGEST_LOG_STD = np.finfo(np.float32).max, 50


def _fields(kind: str, *fields: str) -> list[tuple[str, str]]:
    return [(field, kind) for field in fields]


HEAD = np.dtype(
    [
        *_fields("<u4", "magic", "format", "size", "checksum"),
        ("version", "<u8"),
        ("sizes", _fields("<u4", "observation", "action", "mask", "memory", "row")),
        *_fields("<u4", "work_size", "features", "widest", "outputs", "distribution"),
        *_fields("<u4", "layer_count", "input_count", "number_count"),
        *_fields("<f4", "noise_exponent", "epsilon", "sharpness"),
    ]
)
_ELEMENT = np.dtype(
    _fields("<f8", "centre", "spread", "low", "high", "log_std")
    + _fields("<u4", "choices", "rounds")
)
_GRID_FIELDS = names.GridShape._fields[2:]  # 0 in a layer of another kind
_LAYER = np.dtype(
    _fields("<u4", "network", "kind", "activation", "inputs", "outputs", "offset", *_GRID_FIELDS)
)
_INPUT = np.dtype([("kind", "<u4"), ("width", "<u4"), ("lowest", "<i4")])

# The values of the header's enums.
_NUMBERS, _ONE_HOT, _CATEGORY = range(3)
_ACTIVATIONS = ("linear", "relu", "tanh")
_DISTRIBUTIONS = {
    model_spec.DEFAULT_DISTRIBUTION: 0,
    model_spec.SQUASHED_GAUSSIAN: 1,
    model_spec.EPSILON_GREEDY: 2,
    model_spec.JOINT_EPSILON_GREEDY: 2,
    model_spec.INVERSE_GAP: 3,
    model_spec.JOINT_INVERSE_GAP: 3,
}
# In the order in which they run. To C, an encoder and an LSTM are the actor's first layers.
_NETWORKS = {
    names.ENCODER: 0,
    names.RECURRENT: 0,
    names.ACTOR: 0,
    names.POLICY_ROWS: 1,
    names.SUMMARY: 2,
    names.BASELINE: 3,
}


def _dense(weights: Floats, biases: Floats) -> Floats:
    return np.vstack([weights.T, biases])


def _convolution(weights: Floats, biases: Floats) -> Floats:
    return np.vstack([weights.reshape(-1, len(biases)), biases])


def _lstm(from_input: Floats, from_last: Floats, biases: Floats, more_biases: Floats) -> Floats:
    return _dense(np.hstack([from_input, from_last]), biases + more_biases)


# For each kind of layer: its number in the header, and a function from its tensors to the one
# matrix that C reads. Its sides and the layer's widths bound the working memory that is needed.
_LAYERS: dict[str, tuple[int, Callable[..., Floats]]] = {
    names.DENSE: (0, _dense),
    names.LAYER_NORM: (1, lambda gains, biases: np.vstack([gains, biases])),
    names.LSTM: (2, _lstm),
    names.GRID_CONVOLUTION: (3, _convolution),
}


class PackedPolicy(NamedTuple):
    """The parts of a policy's bytes, in order."""

    head: NDArray[Any]
    elements: NDArray[Any]
    layers: NDArray[Any]
    inputs: NDArray[Any]
    numbers: Floats

    def to_bytes(self) -> bytes:
        return b"".join(part.tobytes() for part in self)


def obstacle(spec: ModelSpec) -> str | None:
    """Say why the C runtime cannot run this model, if it cannot."""
    if spec.model == model_spec.OWN_MODEL:
        return "paceline.h runs only the built-in models, and this policy has your own"
    if unknown := spec.layers.kinds - {*_LAYERS, names.POOL}:
        return f"paceline.h cannot run this policy's layers of the kind {min(unknown)!r}"
    if spec.distribution not in _DISTRIBUTIONS:
        return f"paceline.h lacks this policy's action distribution, {spec.distribution}"
    discrete = [part.leaf for part in spec.observations.parts if part.codes is not None]
    for leaf in discrete + [part.leaf for part in spec.actions.parts if not part.is_box]:
        counts, lowest = leaf.categories()
        if lowest.min() < -_EXACT or (lowest.astype(float) + counts - 1).max() > _EXACT:
            return f"paceline.h takes floats, which cannot hold every value of {leaf.space}"
    return None


def pack(spec: ModelSpec, weights: Weights, noise_exponent: float = 0.0) -> PackedPolicy:
    """`noise_exponent` is how far sampled controls persist from step to step, as in a Sampler."""
    if reason := obstacle(spec):
        raise OptionError(f"{reason}. Export it as ONNX: paceline export RUN --format onnx.")
    row = spec.candidate_rows.width if spec.scores_rows else 0
    shift, scale, limit = weights.scaling
    numbers = [shift, scale, np.minimum(limit, _LARGEST), np.array([*map(tie_weight, range(row))])]
    layers, offset, widest = [], sum(map(len, numbers)), spec.scaled_features
    for network, number in _NETWORKS.items():
        for layer in spec.layers.network(network).rows:
            if layer.kind == names.POOL:  # the runtime pools the rows itself
                continue
            kind, arrange = _LAYERS[layer.kind]
            matrix = arrange(*_tensors(layer, weights.parameters))
            activation, (outputs, inputs, *grid) = _ACTIVATIONS.index(layer.activation), layer.shape
            grid = grid or [0] * len(_GRID_FIELDS)
            layers.append((number, kind, activation, inputs, outputs, offset, *grid))
            numbers.append(matrix.ravel())
            offset += matrix.size
            widest = max(widest, outputs, len(matrix) - 1, matrix.shape[1])

    named = {name: weights.parameters[at] for name, at in spec.layers.parameters.items()}
    packed = PackedPolicy(
        np.zeros((), HEAD),
        _elements(spec, named.get("log_std")),
        np.array(layers, _LAYER),
        _inputs(spec),
        np.concatenate(numbers, dtype="<f4"),
    )
    head, actions = packed.head, spec.actions
    encoded = spec.layers.network(names.POLICY_ROWS).widths[-1] if row else 0
    values = {
        "magic": _MAGIC,
        "format": FORMAT,
        "size": sum(part.nbytes for part in packed),
        "version": weights.version,
        "sizes": (
            context_size(spec),
            actions.width,
            0 if row else actions.logits,
            spec.rnn_size,
            row,
        ),
        "work_size": 2 * widest + spec.rnn_size + actions.width + 3 * encoded,
        "features": spec.scaled_features,
        "widest": widest,
        "outputs": spec.layers.network(names.ACTOR).widths[-1],
        "distribution": _DISTRIBUTIONS[spec.distribution],
        "layer_count": len(packed.layers),
        "input_count": len(packed.inputs),
        "number_count": len(packed.numbers),
        "noise_exponent": noise_exponent,
        "epsilon": np.clip(named.get("epsilon", [0])[0], 0, 1),
        "sharpness": max(named.get("sharpness", [0])[0], 0),
    }
    for field, value in values.items():
        head[field] = value
    head["checksum"] = zlib.crc32(packed.to_bytes()[16:])  # of all that follows the checksum
    return packed


def _tensors(layer: names.Layer, parameters: Floats) -> list[Floats]:
    return [parameters[at : at + np.prod(shape)].reshape(shape) for at, shape in layer.tensors()]


def _inputs(spec: ModelSpec) -> NDArray[Any]:
    inputs: list[tuple[int, int, int]] = []
    for part in context_parts(spec):
        if part.codes is None:
            inputs.append((_NUMBERS, part.leaf.size, 0))
        else:
            kind = _CATEGORY if isinstance(part.leaf.space, Categories) else _ONE_HOT
            inputs += [(kind, *pair) for pair in zip(*part.leaf.categories(), strict=True)]
    return np.array(inputs or [(_NUMBERS, 0, 0)], _INPUT)  # C has no empty arrays


def _elements(spec: ModelSpec, log_std: Floats | None) -> NDArray[Any]:
    layout = spec.actions
    elements, columns = np.zeros(layout.width, _ELEMENT), action_columns(layout)
    elements["centre"], elements["spread"], low, high = action_mapping(layout)
    elements["low"], elements["high"] = _float_bounds(low, high)
    elements["choices"] = np.r_[layout.branches, np.zeros(layout.gaussians)][columns]
    elements["rounds"] = [part.whole_numbers for part in layout.parts for _ in part.mapping.T]
    if log_std is not None:
        is_control = elements["choices"] == 0
        elements["log_std"][is_control] = log_std.clip(-_LARGEST_LOG_STD, _LARGEST_LOG_STD)
    if spec.scores_rows:  # there may be any number of rows
        elements["choices"], elements["high"] = 1, _LARGEST
    return elements


def _float_bounds(low: NDArray[np.float64], high: NDArray[np.float64]) -> tuple[Floats, Floats]:
    """The nearest floats within the bounds, so that an action at a bound is still in its space."""
    lowest, highest = np.clip([low, high], -_LARGEST, _LARGEST).astype(np.float32)
    raised = np.where(lowest < low, np.nextafter(lowest, _LARGEST), lowest)
    lowered = np.where(highest > high, np.nextafter(highest, -_LARGEST), highest)
    return np.minimum(raised, lowered), lowered  # the two cross where no float lies between
