"""A dense encoder and an LSTM (Hochreiter and Schmidhuber, 1997), forward and back through time.

A minibatch has few sequences, so here vectors run along a layer's outputs and not along the rows.
A block's rows come in order of time, and each is padded with zeros to a whole number of strips.
"""

from typing import Any, NamedTuple

import numpy as np

from paceline.engines.base import Floats, Indices
from paceline.engines.kernels import lstm_tiles, tiles
from paceline.engines.kernels.layers import ONE, ZERO, aligned, pitch_for
from paceline.engines.kernels.target import STRIP, TARGET
from paceline.engines.kernels.vectors import Pointer, at
from paceline.runtime.jit import inner, kernel

_FIRST = -1  # in place of the row before a sequence's first
_adding, _tanh = tiles.adding_tiles(), tiles.tanh_tile()
_gates, _gates_gradient = lstm_tiles.gates_tile(), lstm_tiles.gates_gradient_tile()
# The lines of `Lstm.lines`. Each has a row for every step of a block.
# They are NumPy's numbers, as Numba would compile a function anew for each plain constant.
_LINES: Any = np.arange(8)
_ENCODED, _LAST_OUTPUT, _LAST_CELL, CELL, _SQUASHED, AT_OUTPUT, _AT_CELL, _AT_EARLIER = _LINES
_TOP = _LINES[0]


class Lstm(NamedTuple):
    """An encoder, an LSTM, and their working memory for one block."""

    features: int
    width: int
    activation: int
    lstm_start: int  # in `parameters`, which begin with the encoder's
    parameters: Floats
    transposed: Floats  # the three matrices, transposed strip by strip; then the biases
    inputs: Floats  # [row, feature]
    gates: Floats  # [row, 4 * padded width]
    lines: Floats  # [line, row, padded width]
    outputs: Floats  # [row, ...], with room for what else the critic reads
    steps: Indices  # for each row, its step of the batch
    earlier: Indices  # for each row, that of the step before it
    times: Indices  # for each time, its first row

    @classmethod
    def over(
        cls, parameters: Floats, sizes: tuple[int, int, int], activation: str, start: int, rows: int
    ) -> "Lstm":
        """`sizes` are those of the features, the LSTM and the global state."""
        features, width, state = sizes
        padded, inputs = (-(-size // STRIP) * STRIP for size in (width, features))
        return cls(
            features,
            width,
            tiles.RELU if activation == "relu" else tiles.TANH,
            start,
            parameters,
            aligned((features + 8 * width + 5) * padded),
            aligned(rows, inputs),
            aligned(rows, 4 * padded + 16),  # a power of two would share few sets of the cache
            aligned(8, rows, padded),
            aligned(rows, padded + state),
            *(np.zeros(rows + 1, np.int64) for _ in range(3)),
        )


@kernel(nogil=True, variant=TARGET.name)
def transpose_weights(lstm: Lstm) -> None:
    """Bring `transposed` up to date with the parameters."""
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
        own, into = at(weights, (8 * width + gate) * width), at(biases, (1 + gate) * padded)
        for j in range(width):
            into[j] = own[j] + own[4 * width + j]


@kernel(nogil=True, variant=TARGET.name)
def unroll(
    lstm: Lstm, features: Floats, rnn_state: Floats, bounds: Indices, sequences: Indices
) -> int:
    """Run some sequences, each from the state of its first step. Returns their number of rows.

    Sequence `s` has the steps from `bounds[s]` to `bounds[s + 1]`.
    """
    width, padded, stride = lstm.width, lstm.lines.shape[2], lstm.gates.shape[1]
    rows = _line_up(lstm, bounds, sequences)
    transposed, encoded, gates = (
        at(lstm.transposed, 0),
        _line(lstm, _ENCODED, _TOP),
        at(lstm.gates, 0),
    )
    biases, pitch = at(transposed, (lstm.features + 8 * width) * padded), lstm.inputs.shape[1]
    for row in range(rows):
        source = at(features, lstm.steps[row] * lstm.features)
        _copy(at(lstm.inputs, row * pitch), source, lstm.features)
        _copy(at(encoded, row * padded), biases, padded)
        _copy(at(gates, row * stride), at(biases, padded), 4 * padded)
    _add_turned(encoded, padded, at(lstm.inputs, 0), pitch, transposed, rows, padded, lstm.features)
    if lstm.activation == tiles.TANH:
        _tanh((encoded,), (rows * padded,))
    else:
        for n in range(rows * padded):
            encoded[n] = max(encoded[n], ZERO)
    transposed = at(transposed, lstm.features * padded)
    _add_turned(gates, stride, encoded, padded, transposed, rows, 4 * padded, width)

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
        _add_turned(
            at(gates, first * stride), stride, last, padded, transposed, count, 4 * padded, width
        )
        for row in range(first, lstm.times[time]):
            places = (
                at(gates, row * stride),
                _line(lstm, _LAST_CELL, row),
                _line(lstm, CELL, row),
                _line(lstm, _SQUASHED, row),
                at(lstm.outputs, row * lstm.outputs.shape[1]),
            )
            _gates(places, (padded,))
    return rows


@kernel(nogil=True, variant=TARGET.name)
def backpropagate_through_time(lstm: Lstm, rows: int, gradient: Floats) -> None:
    """After `unroll`: add to `gradient` what follows from that in the line AT_OUTPUT.

    Reading the weights as they lie fills a row's padding with their neighbours, but nothing reads
    that back. Writing their gradient adds the inputs' padding, which is 0, to those neighbours.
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
            _gates_gradient(places, (padded,))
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
        own = at(into, part * width * width)
        _add_outer(own, slopes, stride, inputs, padded, width, width, rows)
    for gate in range(4):  # the two biases of a gate have one gradient
        own = at(into, (8 * width + gate) * width)
        _add_rows(own, at(gates, gate * padded), stride, width, rows)
        _copy(at(own, 4 * width), own, width)

    _to_inputs(lstm, weights, _TOP, rows)
    slopes, tanh = _line(lstm, _AT_EARLIER, _TOP), lstm.activation == tiles.TANH
    for n in range(rows * padded):
        slopes[n] *= ONE - encoded[n] * encoded[n] if tanh else np.float32(encoded[n] > 0)
    inputs, pitch = at(lstm.inputs, 0), lstm.inputs.shape[1]
    _add_outer(at(gradient, 0), slopes, padded, inputs, pitch, width, lstm.features, rows)
    _add_rows(at(gradient, width * lstm.features), slopes, padded, width, rows)


@inner
def _line(lstm: Lstm, line: int, row: int) -> Pointer:
    return at(lstm.lines, (line * lstm.lines.shape[1] + row) * lstm.lines.shape[2])


@inner
def _line_up(lstm: Lstm, bounds: Indices, sequences: Indices) -> int:
    """Fill in `steps`, `earlier` and `times`."""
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
    """From the gradient at those rows' gates to that at what `weights` multiply: _AT_EARLIER."""
    width, padded, stride = lstm.width, lstm.lines.shape[2], lstm.gates.shape[1]
    out = _line(lstm, _AT_EARLIER, first)
    _clear(out, (stop - first) * padded)
    for gate in range(4):
        slopes, own = at(lstm.gates, first * stride + gate * padded), at(weights, gate * width**2)
        for strip in range(0, padded, STRIP):
            sizes = (stop - first, padded, stride, 1, width, width)
            _adding((at(out, strip), slopes, at(own, strip)), sizes)


@inner
def _add_turned(
    out: Pointer,
    stride: int,
    x: Pointer,
    pitch: int,
    transposed: Pointer,
    rows: int,
    width: int,
    depth: int,
) -> None:
    """out[rows, width] += x[rows, depth] w', given w as `transpose_weights` leaves it."""
    for strip in range(0, width, STRIP):
        sizes = (rows, stride, pitch, 1, STRIP, depth)
        _adding((at(out, strip), x, at(transposed, strip * depth)), sizes)


@inner
def _add_outer(
    out: Pointer,
    slopes: Pointer,
    stride: int,
    x: Pointer,
    pitch: int,
    height: int,
    width: int,
    rows: int,
) -> None:
    """out[height, width] += the transpose of slopes[rows, height] times x[rows, width]"""
    for strip in range(0, pitch_for(width), STRIP):
        _adding((at(out, strip), slopes, at(x, strip)), (height, width, 1, stride, pitch, rows))


@inner
def _add_rows(out: Pointer, x: Pointer, stride: int, width: int, rows: int) -> None:
    for row in range(rows):
        own = at(x, row * stride)
        for j in range(width):
            out[j] += own[j]


@inner
def _transpose(out: Pointer, weights: Pointer, height: int, width: int) -> None:
    """weights[height, width] as [strip of its height, width, STRIP]. The padding stays 0."""
    for i in range(height):
        into, own = at(out, i // STRIP * STRIP * width + i % STRIP), at(weights, i * width)
        for j in range(width):
            into[j * STRIP] = own[j]


@inner
def _copy(out: Pointer, source: Pointer, count: int) -> None:
    for n in range(count):
        out[n] = source[n]


@inner
def _clear(out: Pointer, count: int) -> None:
    for n in range(count):
        out[n] = ZERO
