"""The kernels that run the built-in recurrent model, for training and for acting."""

from typing import Any, NamedTuple

import numpy as np

from paceline.engines.base import Floats, Indices
from paceline.engines.kernels.layers import Net, backward, forward, pitch_for
from paceline.engines.kernels.lstm import (
    AT_OUTPUT,
    CELL,
    Lstm,
    backpropagate_through_time,
    transpose_weights,
    unroll,
)
from paceline.engines.kernels.network import FusedLoss, infer
from paceline.engines.kernels.scheduler import Block
from paceline.engines.kernels.target import BLOCK_ROWS, TARGET
from paceline.engines.kernels.vectors import at
from paceline.runtime.jit import inner, kernel


class Head(NamedTuple):
    """An MLP that reads the LSTM's output."""

    net: Net
    loss: FusedLoss
    runs: bool  # False for a network that this call leaves out
    # The head's span of the flat gradient. The actor's ends with the distribution's parameters.
    start: int
    stop: int


class RecurrentModel(NamedTuple):
    """An Lstm and two heads, as the scheduler's Model. Its units are sequences of steps.

    The Lstm belongs to the actor, so no gradient reaches it while the critic runs alone.
    """

    lstm: Lstm
    actor: Head
    critic: Head
    features: Floats
    states: Floats
    rnn_state: Floats
    bounds: Indices  # the first step of each sequence, and last the total number of steps
    rows: Indices  # np.arange, made once so that blocks can slice it

    def differentiate_block(self, block: Block) -> None:
        lstm, to_lstm = self.lstm, block.needs_gradient and self.actor.runs
        transpose_weights(lstm)
        count = unroll(lstm, self.features, self.rnn_state, self.bounds, block.units)
        for row in range(count):
            for j in range(self.states.shape[1]):
                lstm.outputs[row, lstm.width + j] = self.states[lstm.steps[row], j]
        slopes = at(lstm.lines[AT_OUTPUT], 0)
        for n in range(count * lstm.lines.shape[2]):
            slopes[n] = 0
        for first in range(0, count, BLOCK_ROWS):
            rows = self.rows[first : min(first + BLOCK_ROWS, count)]
            _run_head(self.actor, lstm, rows, block, to_lstm)
            _run_head(self.critic, lstm, rows, block, to_lstm)
        if to_lstm:
            backpropagate_through_time(lstm, self.features, count, block.gradient)


@inner
def _run_head(head: Head, lstm: Lstm, rows: Indices, block: Block, to_lstm: bool) -> None:
    if not head.runs:
        return
    net, pitch, steps = head.net, pitch_for(len(rows)), lstm.steps[rows[0] : rows[-1] + 1]
    outputs = forward(net, lstm.outputs, rows, pitch)
    gradient, totals = block.gradient[head.start : head.stop], block.totals
    head_block = Block(block.network, steps, block.share, block.needs_gradient, gradient, totals)
    head.loss.differentiate(net, outputs, head_block)
    if block.needs_gradient:
        at_inputs, lines = backward(net, gradient, outputs, pitch, to_lstm), lstm.lines[AT_OUTPUT]
        for r in range(len(rows) if to_lstm else 0):
            slopes = at(lines, rows[r] * lines.shape[1])
            for j in range(lstm.width):
                slopes[j] += at_inputs[j * pitch + r]


@kernel(variant=TARGET.name)
def infer_step(
    lstm_fields: tuple[Any, ...], head_fields: tuple[Any, ...], features: Floats, rnn_state: Floats
) -> tuple[Floats, Floats]:
    """One step of each row through the encoder, the LSTM and a head, after `transpose_weights`.

    Returns the head's outputs and the next recurrent state. The networks come as plain tuples of
    their fields, which Numba accepts from Python much faster than NamedTuples.
    """
    lstm = Lstm(*lstm_fields)
    bounds = np.arange(len(features) + 1)
    next_state, width, room = np.empty_like(rnn_state), lstm.width, len(lstm.inputs)
    for first in range(0, len(features), room):
        rows = bounds[first : min(first + room, len(features))]
        for row in range(unroll(lstm, features, rnn_state, bounds, rows)):
            for j in range(width):
                next_state[first + row, j] = lstm.outputs[row, j]
                next_state[first + row, width + j] = lstm.lines[CELL, row, j]
    return infer(head_fields, next_state), next_state
