"""Experience and weights as messages. Decoding validates uploads, as the kernels do not."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.data.model_spec import ModelSpec
from paceline.data.sample_batch import HEAD, Ending, SampleBatch
from paceline.data.sources import Source, decode_versions, encode_versions
from paceline.data.spaces import ActionLayout
from paceline.data.steps import Records
from paceline.data.weights import Scaling, Weights
from paceline.wire import relay_pb2 as pb
from paceline.wire.protocol import LARGEST_NUMBER, RelayError
from paceline.wire.tensors import expect, pack, unpack

INPUTS = ("features", "pixels", "rnn_state")
_ON_THE_WIRE = {"rnn_state": "memory"}
_OUTCOMES = ("masks", "actions", "log_probs", "rewards")
_HEADS = HEAD.names or ()
_RECORDED, _EXPIRED = Source.RECORDED.code, Source.EXPIRED.code
LARGEST_COUNT = 2**62
_ROUNDING = 1e-5  # float32 may put the log-probability of a certain choice this far above 0


def encode_weights(weights: Weights) -> pb.Weights:
    tensors: dict[str, Any] = {name: pack(array) for name, array in weights.arrays().items()}
    return pb.Weights(version=weights.version, noise_exponent=weights.noise_exponent, **tensors)


def decode_weights(message: pb.Weights) -> Weights:
    names = ("parameters", *Scaling._fields)
    arrays = {name: unpack(getattr(message, name), name) for name in names}
    return Weights.rebuild(
        {"version": message.version, "noise_exponent": message.noise_exponent, **arrays}
    )


def encode_fragments(batch: SampleBatch) -> pb.Fragments:
    finals = batch.finals[batch.bootstrapped]
    return pb.Fragments(
        inputs=pb.Inputs(**pack_columns(batch.steps, INPUTS)),
        finals=pb.Inputs(**pack_columns(finals, INPUTS)),
        final_masks=None if finals["masks"].all() else pack(finals["masks"]),
        versions=pack(encode_versions(batch.steps)),
        **pack_columns(batch.steps, _OUTCOMES),
        **pack_columns(batch.heads, _HEADS),
    )


def decode_fragments(message: pb.Fragments, spec: ModelSpec, terms: pb.Terms) -> SampleBatch:
    """Check and decode an upload. Declared sizes are checked against the actual bytes first."""
    heads = _decode_heads(message, terms)
    step, count = spec.step_type, int(heads["lengths"].sum())
    columns = unpack_columns(message.inputs, "inputs.", INPUTS, step, count)
    columns |= unpack_columns(message, "", _OUTCOMES, step, count)
    check_actions(spec.actions, columns["actions"], columns["masks"])
    codes = expect(message.versions, "versions", np.dtype(np.int64), (count,))
    # The code -1 is refused, since a client may well send it by mistake, for "no version".
    unsampled = (codes == _RECORDED) | (codes == _EXPIRED)
    check_range("versions", np.where(unsampled, 0, codes), 0, LARGEST_COUNT)
    columns["versions"], columns["sources"] = decode_versions(codes)
    if not spec.actions.gaussians:  # a Gaussian's density may exceed 1, so its log may be positive
        _check_log_probs(np.where(unsampled, 0, columns["log_probs"]))

    followed = heads["endings"] != Ending.TERMINATED.value
    if followed.any() and not message.finals.ListFields():
        raise RelayError(
            "A fragment that is OPEN or TRUNCATED needs its final observation, in finals."
        )
    finals = np.zeros(len(heads), step)
    inputs = unpack_columns(message.finals, "finals.", INPUTS, step, followed.sum())
    for name, column in inputs.items():
        finals[name][followed] = column
    finals["masks"] = True
    if message.HasField("final_masks"):
        shape = (int(followed.sum()), spec.actions.logits)
        finals["masks"][followed] = expect(
            message.final_masks, "final_masks", np.dtype(bool), shape
        )
    return SampleBatch(join_columns(columns, step, count), heads, finals)


def check_scores(request: pb.ScoreRequest) -> None:
    totals = np.array([score.total for score in request.scores])
    check_range("the totals of scores", totals, -(LARGEST_NUMBER**2), LARGEST_NUMBER**2)
    ages = np.array([*(score.age for score in request.scores), request.open_age])
    check_range("the ages of scores", ages, 0, LARGEST_NUMBER)


def _decode_heads(message: pb.Fragments, terms: pb.Terms) -> Records:
    count = unpack(message.lengths, "lengths").size
    if not count:
        raise RelayError("lengths is empty. To send no experience, leave fragments out.")
    columns = {n: expect(getattr(message, n), n, HEAD[n], (count,)) for n in _HEADS}
    check_range("lengths", columns["lengths"], 1, terms.longest_fragment)
    check_range("endings", columns["endings"], Ending.OPEN.value, Ending.TRUNCATED.value)
    check_range("episodes", columns["episodes"], 0, 2**63 - 1)
    check_range("first_steps", columns["first_steps"], 0, LARGEST_COUNT)
    check_range("returns", columns["returns"], -(LARGEST_NUMBER**2), LARGEST_NUMBER**2)
    if terms.whole_episodes and (columns["endings"] == Ending.OPEN.value).any():
        raise RelayError("This algorithm has no critic, so no fragment may be OPEN.")
    return join_columns(columns, HEAD, count)


def pack_columns(records: Records, names: tuple[str, ...]) -> dict[str, Any]:
    return {_ON_THE_WIRE.get(n, n): pack(records[n]) for n in names if records[n].size}


def unpack_columns(
    message: Any, prefix: str, names: tuple[str, ...], record: np.dtype[Any], rows: int
) -> dict[str, NDArray[Any]]:
    columns = {}
    for name in names:
        dtype, shape = record[name].base, (int(rows), *record[name].shape)
        field = _ON_THE_WIRE.get(name, name)
        columns[name] = expect(getattr(message, field), prefix + field, dtype, shape)
        if dtype.kind == "f":
            check_range(prefix + field, columns[name], -LARGEST_NUMBER, LARGEST_NUMBER)
    return columns


def join_columns(columns: dict[str, NDArray[Any]], record: np.dtype[Any], count: int) -> Records:
    records = np.zeros(count, record)
    for name, column in columns.items():
        records[name] = column
    return records


def check_range(name: str, values: NDArray[Any], low: float, high: float) -> None:
    if values.size and not (values.min() >= low and values.max() <= high):  # NaN fails both
        place = tuple(np.argwhere(~((values >= low) & (values <= high)))[0].tolist())
        raise RelayError(
            f"{name}{list(place)} is {values[place]}. It must be from {low:g} to {high:g}."
        )


def _check_log_probs(log_probs: NDArray[Any]) -> None:
    if log_probs.max() > _ROUNDING:
        step = log_probs.argmax()
        raise RelayError(
            f"log_probs[{step}] is {log_probs[step]:g}, but that of a discrete choice is at most "
            "0. Send the natural logarithm of its probability."
        )


def check_actions(layout: ActionLayout, actions: NDArray[Any], masks: NDArray[Any]) -> None:
    choices = actions[:, : len(layout.branches)]
    if not (exist := layout.exist(actions)).all():
        step = exist.argmin()
        raise RelayError(
            f"actions[{step}] chooses {choices[step].tolist()}. Each choice must be a whole "
            f"number from 0 to below {layout.branches.tolist()}."
        )
    if not (legal := layout.legal(actions, masks)).all():
        raise RelayError(f"actions[{legal.argmin()}] is forbidden by its own mask.")
