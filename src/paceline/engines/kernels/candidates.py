"""The kernels that run the candidates model, for training and for acting.

The legal rows of a block of steps are packed end to end, and go through ordinary Nets in chunks of
BLOCK_ROWS. So absent rows cost nothing, and are never read. Values for whole steps are stored as
[feature, step] with the block's `pitch`, and those of a chunk as [feature, row] with its own.
"""

import math
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from paceline.data.layers import POOL, LayerTable, RowNetworks
from paceline.data.spaces.candidates import CandidateRows
from paceline.engines.base import Floats, Indices
from paceline.engines.kernels.layers import (
    NOT_TO_INPUTS,
    TO_INPUTS,
    ZERO,
    Net,
    aligned,
    backward,
    pitch_for,
    propagate,
    through_last_activation,
)
from paceline.engines.kernels.network import FusedLoss
from paceline.engines.kernels.replay import Replayed
from paceline.engines.kernels.scheduler import Block
from paceline.engines.kernels.target import BLOCK_ROWS, STRIP, TARGET
from paceline.engines.kernels.vectors import Pointer, at
from paceline.engines.normalizer import standardized
from paceline.runtime.jit import inner, kernel

# These are NumPy scalars, as Numba compiles a function anew for each Python constant passed to it.
_ENCODER, _SUMMARY, _BASELINE, _SCORER = (cast(int, np.intp(index)) for index in range(4))
_ONLY_CHUNK = cast(int, np.intp(0))
_DEPTH, _WEIGHTS, _ACTIVATIONS = range(3)  # the columns of `RowNet.places`


class Steps(NamedTuple):
    """Observations with a line for each step, and the `scaling` that standardises them."""

    features: Floats  # the context, and then the rows
    masks: NDArray[Any]  # bools or bytes
    states: Floats
    scaling: Floats  # the shift, scale and limit of the context's columns, then of a row's


class RowNet(NamedTuple):
    """The actor or the critic of the candidates model, with working memory for `most_steps`.

    Its four networks are the fields of four Nets, stacked. Every further array that a kernel takes
    costs time to compile and to call.
    """

    # [network, 3]: its number of layers, which is 0 if it is absent, and where it begins in
    # `parameters` and in `activations`.
    places: Indices
    widths: Indices
    layers: Indices
    parameters: Floats
    activations: Floats  # the encoder and the scorer keep those of every chunk, for `backward`
    deltas: Floats
    scratch: Floats
    context: int  # how many of the features are the context
    most_steps: int
    outputs: Floats  # [output, step]
    pooled: Floats  # [feature, step]: all that a pool layer can give
    sums: NDArray[np.float64]  # [step, feature]: the sum of the step's encoded rows
    counts: Indices  # each step's number of legal rows
    owners: NDArray[np.uint32]  # each packed row's step; unsigned indices need no check for < 0
    slots: Indices  # each packed row's number among the candidates of its step

    @classmethod
    def over(
        cls, flat: Floats, networks: RowNetworks, rows: CandidateRows, most_steps: int
    ) -> "RowNet":
        """Run the `networks` on the model's `flat` weights, which are shared and not copied."""
        room, origin = most_steps * rows.count, networks.encoder.span.start
        deepest, size = max(len(network.rows) for network in networks), 0
        places, widths = np.zeros((4, 3), np.int64), np.zeros((4, deepest + 1), np.int64)
        layers = np.zeros((4, deepest, 3), np.int64)
        for index, network in enumerate(networks):
            if after_pool := tuple(layer for layer in network.rows if layer.kind != POOL):
                net, depth = Net.over(flat, LayerTable(after_pool)), len(after_pool)
                places[index] = depth, after_pool[0].offset - origin, size
                widths[index, : depth + 1], layers[index, :depth] = net.widths, net.layers
                chunks = math.ceil(room / BLOCK_ROWS) if index in (_ENCODER, _SCORER) else 1
                size += chunks * len(net.activations)
        width = networks.encoder.widths[-1]
        pooled = max(width + 1 + rows.context, widths[_BASELINE, 0])
        return cls(
            places,
            widths,
            layers,
            flat[origin:],
            aligned(size),
            aligned(4, 2, widths.max() * BLOCK_ROWS),
            net.scratch,
            rows.context,
            most_steps,
            aligned(rows.count * math.ceil(most_steps / STRIP) * STRIP),
            aligned(pooled * BLOCK_ROWS),
            np.zeros((most_steps, width)),
            np.zeros(most_steps, np.int64),
            np.zeros(room, np.uint32),
            np.zeros(room, np.int64),
        )


class CandidatesModel(NamedTuple):
    """The actor and the critic as the scheduler's Model. A block runs one of them."""

    actor: RowNet
    critic: RowNet
    actor_loss: FusedLoss
    critic_loss: FusedLoss
    head: Net  # stands for the last layer in the losses: it has the outputs' deltas, and scratch
    steps: Steps

    def differentiate_block(self, block: Block) -> None:
        is_actor, head, count = block.network == 0, self.head, len(block.units)
        net, width = (self.actor, head.widths[0]) if is_actor else (self.critic, 1)
        pack(net, self.steps, block.units)
        outputs = propagate_rows(net, count, width)
        if is_actor:
            self.actor_loss.differentiate(head, outputs, block)
        else:
            self.critic_loss.differentiate(head, outputs, block)
        if block.needs_gradient:
            backpropagate_rows(net, at(head.deltas, 0), count, width, block.gradient)


class ReplayedCandidates(NamedTuple):
    """ReplayedActors for the candidates model."""

    actor: Net
    target_actor: Net
    rows: RowNet
    target_rows: RowNet

    def run_actor(self, replayed: Replayed, slots: Indices) -> Pointer:
        width = self.actor.widths[0]
        _pack_replayed(self.rows, replayed, slots, width)
        return propagate_rows(self.rows, len(slots), width)

    def run_with_target(self, replayed: Replayed, slots: Indices) -> tuple[Pointer, Pointer]:
        width = self.actor.widths[0]
        _pack_replayed(self.rows, replayed, slots, width)
        _pack_replayed(self.target_rows, replayed, slots, width)
        outputs = propagate_rows(self.rows, len(slots), width)
        return outputs, propagate_rows(self.target_rows, len(slots), width)

    def backpropagate_actor(self, outputs: Pointer, count: int, gradient: Floats) -> None:
        deltas, width = at(self.actor.deltas, 0), self.actor.widths[0]
        backpropagate_rows(self.rows, deltas, count, width, gradient)


@inner
def _pack_replayed(net: RowNet, replayed: Replayed, slots: Indices, width: int) -> None:
    masks = replayed.bytes[:, replayed.masks_at : replayed.masks_at + width]
    pack(net, Steps(replayed.floats, masks, replayed.floats[:, :0], replayed.scaling), slots)


# This kernel keeps the GIL: for the few rows of an acting step, handing it over costs too much.
@kernel(variant=TARGET.name)
def infer_rows(fields: tuple[Any, ...], steps: Steps, width: int) -> Floats:
    """Return `width` outputs for each step, from the RowNet with these `fields`.

    No step affects another step's result.
    """
    net, units = RowNet(*fields), np.arange(len(steps.features))
    outputs = np.empty((len(units), width), np.float32)
    for first in range(0, len(units), net.most_steps):
        part = units[first : first + net.most_steps]
        pack(net, steps, part)
        results, pitch = propagate_rows(net, len(part), width), pitch_for(len(part))
        for step in range(len(part)):
            for j in range(width):
                outputs[first + step, j] = results[j * pitch + step]
    return outputs


@inner
def pack(net: RowNet, steps: Steps, units: Indices) -> None:
    """List the legal rows of the steps `units`, and standardise them into the encoder's inputs."""
    features, masks, scaling, context = steps.features, steps.masks, steps.scaling, net.context
    total, pitch = 0, pitch_for(len(units))
    lines, width = len(net.pooled) // BLOCK_ROWS, net.sums.shape[1]
    pooled, extras = at(net.pooled, 0), at(net.pooled, width * pitch)
    for n in range(lines * pitch):
        pooled[n] = ZERO
    for step in range(len(units)):
        unit, first = units[step], total
        for slot in range(masks.shape[1]):
            if masks[unit, slot]:
                net.owners[total], net.slots[total] = step, slot
                total += 1
        net.counts[step], extras[step] = total - first, math.log1p(total - first)
        for j in range(context):
            extras[(1 + j) * pitch + step] = standardized(features[unit, j], scaling, j)
        for j in range(min(steps.states.shape[1], lines - width - 1 - context)):
            extras[(1 + context + j) * pitch + step] = steps.states[unit, j]

    inputs = scaling.shape[1]
    for first in range(0, total, BLOCK_ROWS):
        encoder = _network(net, _ENCODER, first)
        count, chunk_pitch = _chunk_size(first, total)
        x = at(encoder.activations, 0)
        for r in range(count):
            step = net.owners[first + r]
            unit, start = units[step], net.slots[first + r] * (inputs - context)
            for j in range(context):
                x[j * chunk_pitch + r] = extras[(1 + j) * pitch + step]
            for j in range(context, inputs):
                x[j * chunk_pitch + r] = standardized(features[unit, start + j], scaling, j)
        for r in range(count, chunk_pitch):
            for j in range(inputs):
                x[j * chunk_pitch + r] = ZERO


@inner
def propagate_rows(net: RowNet, steps: int, outputs: int) -> Pointer:
    """After `pack`: return the outputs as [output, step]. An absent row's is the baseline alone."""
    pitch, total, width = pitch_for(steps), _total_rows(net, steps), net.sums.shape[1]
    for step in range(steps):
        for j in range(width):
            net.sums[step, j] = 0
    # Sums of float32 numbers are all but exact in float64, so the rows' order leaves no trace.
    for first in range(0, total, BLOCK_ROWS):
        encoder = _network(net, _ENCODER, first)
        count, chunk_pitch = _chunk_size(first, total)
        encoded = propagate(encoder, chunk_pitch)
        for r in range(count):
            sums = net.sums[net.owners[first + r]]
            for j in range(width):
                sums[j] += encoded[j * chunk_pitch + r]
    pooled = at(net.pooled, 0)
    for step in range(steps):
        share = 1 / max(net.counts[step], 1)
        for j in range(width):
            pooled[j * pitch + step] = net.sums[step, j] * share

    baseline, summary = _network(net, _BASELINE, _ONLY_CHUNK), _network(net, _SUMMARY, _ONLY_CHUNK)
    results = at(net.outputs, 0)
    for n in range(outputs * pitch):
        results[n] = ZERO
    if len(baseline.layers):
        _copy(at(baseline.activations, 0), pooled, baseline.widths[0] * pitch)
        values = propagate(baseline, pitch)
        for j in range(outputs):
            _copy(at(results, j * pitch), values, pitch)
    if len(summary.layers):
        _copy(at(summary.activations, 0), pooled, width * pitch)
        summaries = propagate(summary, pitch)
        for first in range(0, total, BLOCK_ROWS):
            encoder = _network(net, _ENCODER, first)
            count, chunk_pitch = _chunk_size(first, total)
            scorer, owners = _network(net, _SCORER, first), net.owners[first : first + count]
            x = at(scorer.activations, 0)
            _copy(x, _outputs_of(encoder, chunk_pitch), width * chunk_pitch)
            _add_to_rows(x, summaries, owners, width, pitch)
            scores = propagate(scorer, chunk_pitch)
            for r in range(count):
                results[net.slots[first + r] * pitch + owners[r]] += scores[r]
    return results


@inner
def backpropagate_rows(
    net: RowNet, deltas: Pointer, steps: int, outputs: int, gradient: Floats
) -> None:
    """After `propagate_rows`: backpropagate the `deltas` of its outputs, and add to `gradient`.

    A name such as `at_means` is the gradient at the means.
    """
    pitch, total, width = pitch_for(steps), _total_rows(net, steps), net.sums.shape[1]
    baseline, summary = _network(net, _BASELINE, _ONLY_CHUNK), _network(net, _SUMMARY, _ONLY_CHUNK)
    at_means, has_scorer = at(net.pooled, 0), len(summary.layers) > 0
    for n in range(width * pitch):
        at_means[n] = ZERO
    if len(baseline.layers):
        _copy(at(baseline.deltas, 0), deltas, pitch)
        for j in range(1, outputs):
            _add(at(baseline.deltas, 0), at(deltas, j * pitch), pitch)
        part, values = gradient[net.places[_BASELINE, _WEIGHTS] :], _outputs_of(baseline, pitch)
        _add(at_means, backward(baseline, part, values, pitch, TO_INPUTS), width * pitch)
    if has_scorer:
        at_summaries = at(summary.deltas, 0)
        for n in range(width * pitch):
            at_summaries[n] = ZERO
        for first in range(0, total, BLOCK_ROWS):
            scorer = _network(net, _SCORER, first)
            count, chunk_pitch = _chunk_size(first, total)
            owners, at_scores = net.owners[first : first + count], at(scorer.deltas, 0)
            for r in range(count):
                at_scores[r] = deltas[net.slots[first + r] * pitch + owners[r]]
            for r in range(count, chunk_pitch):
                at_scores[r] = ZERO
            part = gradient[net.places[_SCORER, _WEIGHTS] :]
            at_inputs = backward(
                scorer, part, _outputs_of(scorer, chunk_pitch), chunk_pitch, TO_INPUTS
            )
            _add_to_steps(at_summaries, at_inputs, owners, width, pitch)
            # The scorer's inputs are needed no more, so their gradient waits in their place.
            _copy(at(scorer.activations, 0), at_inputs, width * chunk_pitch)
        part, summaries = gradient[net.places[_SUMMARY, _WEIGHTS] :], _outputs_of(summary, pitch)
        _add(at_means, backward(summary, part, summaries, pitch, TO_INPUTS), width * pitch)

    for step in range(steps):
        share = np.float32(1 / max(net.counts[step], 1))
        for j in range(width):
            at_means[j * pitch + step] *= share
    for first in range(0, total, BLOCK_ROWS):
        encoder = _network(net, _ENCODER, first)
        count, chunk_pitch = _chunk_size(first, total)
        at_encoded, encoded = at(encoder.deltas, 0), _outputs_of(encoder, chunk_pitch)
        if has_scorer:
            waiting = at(_network(net, _SCORER, first).activations, 0)
            _copy(at_encoded, waiting, width * chunk_pitch)
        else:
            for n in range(width * chunk_pitch):
                at_encoded[n] = ZERO
        _add_to_rows(at_encoded, at_means, net.owners[first : first + count], width, pitch)
        through_last_activation(encoder, encoded, chunk_pitch)
        backward(encoder, gradient, encoded, chunk_pitch, NOT_TO_INPUTS)


@inner
def _network(net: RowNet, index: int, first: int) -> Net:
    """One of the four networks, with the activations of the chunk that begins at row `first`.

    The Net holds views without reference counts, so only `inner` functions may call this.
    """
    depth, start = net.places[index, _DEPTH], net.places[index, _ACTIVATIONS]
    for layer in range(depth + 1):
        start += net.widths[index, layer] * first
    widths, layers = net.widths[index, : depth + 1], net.layers[index, :depth]
    parameters = net.parameters[net.places[index, _WEIGHTS] :]
    activations = net.activations[start:]
    return Net(widths, layers, parameters, activations, net.deltas[index], net.scratch, None)


@inner
def _chunk_size(first: int, total: int) -> tuple[int, int]:
    """The number of rows and the pitch of the chunk that begins at packed row `first`."""
    count = min(BLOCK_ROWS, total - first)
    return count, pitch_for(count)


@inner
def _total_rows(net: RowNet, steps: int) -> int:
    total = 0
    for step in range(steps):
        total += net.counts[step]
    return total


@inner
def _outputs_of(net: Net, pitch: int) -> Pointer:
    start = 0
    for layer in range(len(net.layers)):
        start += net.widths[layer] * pitch
    return at(net.activations, start)


@inner
def _add_to_rows(rows: Pointer, steps: Pointer, owners: Any, width: int, pitch: int) -> None:
    """Add each step's `width` features to every one of its rows in a chunk."""
    chunk_pitch = pitch_for(len(owners))
    for j in range(width):
        row_line, step_line = at(rows, j * chunk_pitch), at(steps, j * pitch)
        for r in range(len(owners)):
            row_line[r] += step_line[owners[r]]


@inner
def _add_to_steps(steps: Pointer, rows: Pointer, owners: Any, width: int, pitch: int) -> None:
    """Add the `width` features of each row in a chunk to those of its step."""
    chunk_pitch = pitch_for(len(owners))
    for r in range(len(owners)):
        step, row = at(steps, owners[r]), at(rows, r)
        for j in range(width):
            step[j * pitch] += row[j * chunk_pitch]


@inner
def _copy(target: Pointer, source: Pointer, count: int) -> None:
    for n in range(count):
        target[n] = source[n]


@inner
def _add(target: Pointer, source: Pointer, count: int) -> None:
    for n in range(count):
        target[n] += source[n]
