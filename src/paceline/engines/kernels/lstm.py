"""An encoder and an LSTM (Hochreiter and Schmidhuber, 1997), forward and back through time.

A minibatch has few sequences, so here vectors run along a layer's outputs and not along the rows.
A row is one step of one sequence. A block's rows are ordered by time, and each row is padded with
zeros to a whole number of strips, which is the width that the vector code works on.
"""

from typing import Any, NamedTuple

import numpy as np

from paceline.data.layers import ENCODER, RECURRENT, LayerTable
from paceline.engines.base import Floats, Indices
from paceline.engines.kernels import lstm_tiles, tiles
from paceline.engines.kernels.layers import (
    ACTIVATION_CODES,
    NOT_TO_INPUTS,
    ONE,
    ZERO,
    Net,
    aligned,
    backward,
    forward,
    pitch_for,
)
from paceline.engines.kernels.target import BLOCK_ROWS, STRIP, TARGET
from paceline.engines.kernels.vectors import Pointer, at
from paceline.runtime.jit import inner, kernel

_FIRST = -1  # in `Lstm.earlier`: this row is a sequence's first step
# Indices of the buffers ("lines") in `Lstm.lines`. SQUASHED is tanh(cell), and AT_X is the gradient
# at X. These are NumPy scalars, as Numba compiles a function anew for each Python constant.
_LINES: Any = np.arange(8)
_ENCODED, _LAST_OUTPUT, _LAST_CELL, CELL, _SQUASHED, AT_OUTPUT, _AT_CELL, _AT_EARLIER = _LINES
_TOP = _LINES[0]  # row 0, also as a NumPy scalar

Matrix = tuple[Pointer, int]  # its first element, and the distance from one row to the next


class Lstm(NamedTuple):
    """An encoder, an LSTM, and their working memory for one block.

    The usual encoder is one dense layer. It runs here in the LSTM's layout, which fills the vector
    lanes even when there is only one row. Any other encoder runs as a Net.
    """

    encoder: tuple[Any, ...]  # the fields of that Net
    features: int
    width: int
    activation: int  # of the encoder's last layer
    lstm_start: int  # the LSTM's offset in `parameters`, which begin with the encoder's
    parameters: Floats
    transposed: Floats  # the three matrices, transposed strip by strip; then the biases
    inputs: Floats  # [row, feature]
    gates: Floats  # [row, 4 * padded width]
    lines: Floats  # [line, row, padded width]
    outputs: Floats  # [row, ...]: the LSTM's output, then the global state for the critic
    steps: Indices  # for each row, its step's index in the batch
    earlier: Indices  # for each row, the row of the step before it in its sequence
    times: Indices  # for each time step, the first of its rows

    @classmethod
    def over(cls, flat: Floats, table: LayerTable, state_size: int, rows: int) -> "Lstm":
        """Run the model in `table` on its `flat` vector of weights, for up to so many rows."""
        encoder = table.network(ENCODER)
        features, *_, width = encoder.widths
        padded, padded_features = (-(-size // STRIP) * STRIP for size in (width, features))
        return cls(
            Net.over(flat, encoder)[:],
            features,
            width,
            ACTIVATION_CODES[encoder.rows[-1].activation],
            table.network(RECURRENT).span.start,
            flat,
            aligned((features + 8 * width + 5) * padded),
            aligned(rows, padded_features),
            # With a power of two between rows, they would all compete for a few sets of the cache.
            aligned(rows, 4 * padded + 16),
            aligned(8, rows, padded),
            aligned(rows, padded + state_size),
            *(np.zeros(rows + 1, np.int64) for _ in range(3)),
        )


@kernel(nogil=True, variant=TARGET.name)
def transpose_weights(lstm: Lstm) -> None:
    """Copy the current weights to `lstm.transposed`, in the order that `unroll` reads them."""
    features, width, padded = lstm.features, lstm.width, lstm.lines.shape[2]
    transposed, weights = at(lstm.transposed, 0), at(lstm.parameters, 0)
    _transpose(transposed, weights, width, features)
    biases = at(transposed, (features + 8 * width) * padded)
    _copy(biases, at(weights, width * features), width)
    weights = at(weights, lstm.lstm_start)
    for part in range(8):  # each gate's weights for the input, then those for the last output
        into = at(transposed, (features + part * width) * padded)
        _transpose(into, at(weights, part * width * width), width, width)
    for gate in range(4):
        stored, into = at(weights, (8 * width + gate) * width), at(biases, (1 + gate) * padded)
        for j in range(width):
            into[j] = stored[j] + stored[4 * width + j]  # each gate has two biases


@kernel(nogil=True, variant=TARGET.name)
def unroll(
    lstm: Lstm, features: Floats, rnn_state: Floats, bounds: Indices, sequences: Indices
) -> int:
    """Run the chosen `sequences` forward, each from the `rnn_state` of its first step.

    This fills `lstm.outputs` with a row for each step, and returns the number of steps.
    Sequence `s` has the steps from `bounds[s]` to `bounds[s + 1]`.
    """
    width, padded, stride = lstm.width, lstm.lines.shape[2], lstm.gates.shape[1]
    rows = _line_up(lstm, bounds, sequences)
    transposed, gates = at(lstm.transposed, 0), at(lstm.gates, 0)
    encoded = _line(lstm, _ENCODED, _TOP)
    biases, pitch = at(transposed, (lstm.features + 8 * width) * padded), lstm.inputs.shape[1]
    for row in range(rows):
        source = at(features, lstm.steps[row] * lstm.features)
        _copy(at(lstm.inputs, row * pitch), source, lstm.features)
        _copy(at(encoded, row * padded), biases, padded)
        _copy(at(gates, row * stride), at(biases, padded), 4 * padded)
    if len(Net(*lstm.encoder).layers) > 1:
        _encode_with_net(lstm, features, rows)
    else:
        inputs = (at(lstm.inputs, 0), pitch)
        _add_product((encoded, padded), inputs, transposed, rows, padded, lstm.features)
        if lstm.activation == tiles.TANH:
            tiles.tanh((encoded,), (rows * padded,))
        else:
            for n in range(rows * padded):
                encoded[n] = max(encoded[n], ZERO)
    transposed = at(transposed, lstm.features * padded)
    _add_product((gates, stride), (encoded, padded), transposed, rows, 4 * padded, width)

    transposed, time = at(transposed, 4 * width * padded), 0
    while lstm.times[time] < rows:
        first, time = lstm.times[time], time + 1
        for row in range(first, lstm.times[time]):
            earlier = lstm.earlier[row]
            if earlier == _FIRST:
                output = at(rnn_state, lstm.steps[row] * 2 * width)
                cell = at(output, width)
            else:
                output = at(lstm.outputs, earlier * lstm.outputs.shape[1])
                cell = _line(lstm, CELL, earlier)
            _copy(_line(lstm, _LAST_OUTPUT, row), output, width)
            _copy(_line(lstm, _LAST_CELL, row), cell, width)
        last, count = _line(lstm, _LAST_OUTPUT, first), lstm.times[time] - first
        new_gates = (at(gates, first * stride), stride)
        _add_product(new_gates, (last, padded), transposed, count, 4 * padded, width)
        for row in range(first, lstm.times[time]):
            places = (
                at(gates, row * stride),
                _line(lstm, _LAST_CELL, row),
                _line(lstm, CELL, row),
                _line(lstm, _SQUASHED, row),
                at(lstm.outputs, row * lstm.outputs.shape[1]),
            )
            lstm_tiles.apply_gates(places, (padded,))
    return rows


@kernel(nogil=True, variant=TARGET.name)
def backpropagate_through_time(lstm: Lstm, features: Floats, rows: int, gradient: Floats) -> None:
    """After `unroll`: backpropagate from the line AT_OUTPUT, and add to the flat `gradient`.

    The weights and their gradient are not padded, so a whole strip may run past the end of a row of
    weights. That is harmless: what is read there lands in padding that nothing uses, and what is
    added there comes from the inputs' padding, which is 0.
    """
    width, padded, stride = lstm.width, lstm.lines.shape[2], lstm.gates.shape[1]
    gates, weights = at(lstm.gates, 0), at(lstm.parameters, lstm.lstm_start)
    _clear(_line(lstm, _AT_CELL, _TOP), rows * padded)
    time = 0
    while lstm.times[time] < rows:
        time += 1
    while time:
        first, stop = lstm.times[time - 1], lstm.times[time]
        for row in range(first, stop):
            places = (
                at(gates, row * stride),
                _line(lstm, _LAST_CELL, row),
                _line(lstm, _SQUASHED, row),
                _line(lstm, AT_OUTPUT, row),
                _line(lstm, _AT_CELL, row),
            )
            lstm_tiles.gates_gradient(places, (padded,))
        time -= 1
        if time:
            _to_inputs(lstm, at(weights, 4 * width * width), first, stop)
            for row in range(first, stop):
                into, earlier = _line(lstm, AT_OUTPUT, lstm.earlier[row]), lstm.earlier[row]
                slopes = _line(lstm, _AT_EARLIER, row)
                for j in range(width):
                    into[j] += slopes[j]
                _copy(_line(lstm, _AT_CELL, earlier), _line(lstm, _AT_CELL, row), width)

    into, encoded = at(gradient, lstm.lstm_start), _line(lstm, _ENCODED, _TOP)
    for part in range(8):
        slopes = at(gates, part % 4 * padded)
        inputs = encoded if part < 4 else _line(lstm, _LAST_OUTPUT, _TOP)
        at_weights = at(into, part * width * width)
        _add_outer(at_weights, (slopes, stride), (inputs, padded), width, width, rows)
    for gate in range(4):  # a gate's two biases are added, so they have the same gradient
        at_biases = at(into, (8 * width + gate) * width)
        _add_rows(at_biases, at(gates, gate * padded), stride, width, rows)
        _copy(at(at_biases, 4 * width), at_biases, width)

    _to_inputs(lstm, weights, _TOP, rows)
    slopes, tanh = _line(lstm, _AT_EARLIER, _TOP), lstm.activation == tiles.TANH
    if lstm.activation != tiles.LINEAR:
        for n in range(rows * padded):
            slopes[n] *= ONE - encoded[n] * encoded[n] if tanh else np.float32(encoded[n] > 0)
    if len(Net(*lstm.encoder).layers) > 1:
        _backpropagate_through_net(lstm, features, rows, gradient)
    else:
        input_rows = (at(lstm.inputs, 0), lstm.inputs.shape[1])
        _add_outer(at(gradient, 0), (slopes, padded), input_rows, width, lstm.features, rows)
        _add_rows(at(gradient, width * lstm.features), slopes, padded, width, rows)


@inner
def _encode_with_net(lstm: Lstm, features: Floats, rows: int) -> None:
    encoder = Net(*lstm.encoder)
    for first in range(0, rows, BLOCK_ROWS):
        steps = lstm.steps[first : min(first + BLOCK_ROWS, rows)]
        pitch = pitch_for(len(steps))
        outputs = forward(encoder, features, steps, pitch)
        for r in range(len(steps)):
            encoded = _line(lstm, _ENCODED, first + r)
            for j in range(lstm.width):
                encoded[j] = outputs[j * pitch + r]


@inner
def _backpropagate_through_net(lstm: Lstm, features: Floats, rows: int, gradient: Floats) -> None:
    """Backpropagate from _AT_EARLIER. A Net keeps one block's activations, so `forward` reruns."""
    encoder = Net(*lstm.encoder)
    deltas = at(encoder.deltas, 0)
    for first in range(0, rows, BLOCK_ROWS):
        steps = lstm.steps[first : min(first + BLOCK_ROWS, rows)]
        pitch = pitch_for(len(steps))
        outputs = forward(encoder, features, steps, pitch)
        _clear(deltas, lstm.width * pitch)
        for r in range(len(steps)):
            slopes = _line(lstm, _AT_EARLIER, first + r)
            for j in range(lstm.width):
                deltas[j * pitch + r] = slopes[j]
        backward(encoder, gradient, outputs, pitch, NOT_TO_INPUTS)


@inner
def _line(lstm: Lstm, line: int, row: int) -> Pointer:
    return at(lstm.lines, (line * lstm.lines.shape[1] + row) * lstm.lines.shape[2])


@inner
def _line_up(lstm: Lstm, bounds: Indices, sequences: Indices) -> int:
    """Order the steps by time, filling in `steps`, `earlier` and `times`. Returns their number."""
    for row in range(len(sequences)):
        lstm.steps[row], lstm.earlier[row] = bounds[sequences[row]], _FIRST
    first, rows, time = 0, len(sequences), 0
    while first < rows:
        lstm.times[time], row, stop = first, first, rows
        time += 1
        for sequence in sequences:
            length = bounds[sequence + 1] - bounds[sequence]
            if length > time:
                lstm.steps[rows], lstm.earlier[rows] = bounds[sequence] + time, row
                rows += 1
            row += length >= time
        first = stop
    lstm.times[time] = rows
    return rows


@inner
def _to_inputs(lstm: Lstm, weights: Pointer, first: int, stop: int) -> None:
    """Backpropagate these rows from their gates through `weights`, into the line _AT_EARLIER."""
    width, padded, stride = lstm.width, lstm.lines.shape[2], lstm.gates.shape[1]
    out = _line(lstm, _AT_EARLIER, first)
    _clear(out, (stop - first) * padded)
    for gate in range(4):
        slopes = at(lstm.gates, first * stride + gate * padded)
        gate_weights = at(weights, gate * width**2)
        for strip in range(0, padded, STRIP):
            sizes = (stop - first, padded, stride, 1, width, width)
            tiles.add_product((at(out, strip), slopes, at(gate_weights, strip)), sizes)


@inner
def _add_product(
    out: Matrix, x: Matrix, transposed: Pointer, rows: int, width: int, depth: int
) -> None:
    """out[rows, width] += x[rows, depth] times weights that `transpose_weights` has arranged."""
    (out_start, stride), (x_start, pitch) = out, x
    for strip in range(0, width, STRIP):
        places = (at(out_start, strip), x_start, at(transposed, strip * depth))
        tiles.add_product(places, (rows, stride, pitch, 1, STRIP, depth))


@inner
def _add_outer(out: Pointer, slopes: Matrix, x: Matrix, height: int, width: int, rows: int) -> None:
    """out[height, width] += the transpose of slopes[rows, height] times x[rows, width]"""
    (slopes_start, stride), (x_start, pitch) = slopes, x
    for strip in range(0, pitch_for(width), STRIP):
        places = (at(out, strip), slopes_start, at(x_start, strip))
        tiles.add_product(places, (height, width, 1, stride, pitch, rows))


@inner
def _add_rows(out: Pointer, x: Pointer, stride: int, width: int, rows: int) -> None:
    for row in range(rows):
        source = at(x, row * stride)
        for j in range(width):
            out[j] += source[j]


@inner
def _transpose(out: Pointer, weights: Pointer, height: int, width: int) -> None:
    """Copy weights[height, width] to out[height // STRIP, width, STRIP]. The padding stays 0."""
    for i in range(height):
        into, source = at(out, i // STRIP * STRIP * width + i % STRIP), at(weights, i * width)
        for j in range(width):
            into[j * STRIP] = source[j]


@inner
def _copy(out: Pointer, source: Pointer, count: int) -> None:
    for n in range(count):
        out[n] = source[n]


@inner
def _clear(out: Pointer, count: int) -> None:
    for n in range(count):
        out[n] = ZERO
