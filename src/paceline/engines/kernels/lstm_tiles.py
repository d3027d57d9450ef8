"""An LSTM's gates, forward and backward, for one step of one sequence.

A step's gates are stored as [input, forget, cell, output], each `width` floats, padded to STRIP.
"""

from typing import Any

from paceline.engines.kernels.elementary import emit_tanh
from paceline.engines.kernels.target import TARGET
from paceline.engines.kernels.vectors import Emitter, inlined, multiply_add


@inlined(TARGET.lanes, pointers=5, numbers=1)
def apply_gates(emit: Emitter, *arguments: Any) -> None:
    """Apply the gates' activations in place, and compute the new cell, its tanh and the output."""
    gates, last_cell, cell, squashed, output, width = arguments
    builder, half = emit.builder, emit.vector(0.5)

    def sigmoid(builder: Any, x: Any) -> Any:
        return multiply_add(builder, emit_tanh(builder, builder.fmul(x, half)), half, half)

    with emit.loop(width, emit.width) as (j, _):
        values = []
        for gate, activate in enumerate((sigmoid, sigmoid, emit_tanh, sigmoid)):
            place = emit.step(emit.step(gates, gate, width), j)
            values.append(activate(builder, emit.load(place)))
            emit.store(values[-1], place)
        input_gate, forget_gate, cell_gate, output_gate = values
        kept = builder.fmul(forget_gate, emit.load(emit.step(last_cell, j)))
        new_cell = multiply_add(builder, input_gate, cell_gate, kept)
        tanh = emit_tanh(builder, new_cell)
        emit.store(new_cell, emit.step(cell, j))
        emit.store(tanh, emit.step(squashed, j))
        emit.store(builder.fmul(output_gate, tanh), emit.step(output, j))


@inlined(TARGET.lanes, pointers=5, numbers=1)
def gates_gradient(emit: Emitter, *arguments: Any) -> None:
    """Backpropagate one step, given the gradients at its output and its cell.

    The gates are overwritten with the gradient before their activations, and the cell's gradient
    with that of the previous step's cell.
    """
    gates, last_cell, squashed, at_output, at_cell, width = arguments
    builder, ones, times = emit.builder, emit.vector(1.0), emit.builder.fmul

    def through_sigmoid(slope: Any, y: Any) -> Any:
        return times(slope, times(y, builder.fsub(ones, y)))

    def through_tanh(slope: Any, y: Any) -> Any:
        return times(slope, multiply_add(builder, builder.fneg(y), y, ones))

    with emit.loop(width, emit.width) as (j, _):
        places = [emit.step(emit.step(gates, gate, width), j) for gate in range(4)]
        input_gate, forget_gate, cell_gate, output_gate = map(emit.load, places)
        last, tanh, d_output, d_cell = (
            emit.load(emit.step(line, j)) for line in (last_cell, squashed, at_output, at_cell)
        )
        d_cell = builder.fadd(d_cell, through_tanh(times(d_output, output_gate), tanh))
        slopes = (
            through_sigmoid(times(d_cell, cell_gate), input_gate),
            through_sigmoid(times(d_cell, last), forget_gate),
            through_tanh(times(d_cell, input_gate), cell_gate),
            through_sigmoid(times(d_output, tanh), output_gate),
        )
        for slope, place in zip(slopes, places, strict=True):
            emit.store(slope, place)
        emit.store(times(d_cell, forget_gate), emit.step(at_cell, j))
