"""A small builder of ONNX graphs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

OPSET, IR_VERSION = 18, 8  # of 2022, so that runtimes in the field can load the file
ALL_COLUMNS = 1 << 62  # a number of columns that reaches the end of any tensor
Dimensions = Sequence[int | str]  # a name stands for a size that may differ between calls


class Graph:
    """A graph being built, whose values are named by strings. Inputs and outputs are batched."""

    def __init__(self) -> None:
        self._proto = onnx.GraphProto(name="policy")

    def input(self, name: str, dtype: DTypeLike, shape: Dimensions) -> str:
        self._proto.input.append(_batched(name, dtype, shape))
        return name

    def output(
        self, name: str, value: str, dtype: DTypeLike, shape: Dimensions, *, first: bool = False
    ) -> None:
        self._proto.node.append(helper.make_node("Identity", [value], [name]))
        place = 0 if first else len(self._proto.output)
        self._proto.output.insert(place, _batched(name, dtype, shape))

    def weights(self, name: str, shape: Sequence[int]) -> str:
        """An input that is the same for the whole batch."""
        self._proto.input.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
        return name

    def unbatched_output(self, name: str, value: str, size: int) -> None:
        self._proto.node.append(helper.make_node("Identity", [value], [name]))
        self._proto.output.append(
            helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [size])
        )

    def add(self, operator: str, *operands: Any, **attributes: Any) -> str:
        """Apply an operator. An operand that is not a name becomes a constant."""
        names = [x if isinstance(x, str) else self._constant(x) for x in operands]
        result = f"{operator}_{len(self._proto.node)}"
        self._proto.node.append(helper.make_node(operator, names, [result], **attributes))
        return result

    def cast(self, value: str, dtype: DTypeLike) -> str:
        return self.add("Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, value: str, shape: Sequence[int]) -> str:
        return self.add("Reshape", value, np.array([-1, *shape], np.int64))

    def per_step(self, value: str, shape: Sequence[int]) -> str:
        """Keep the batch's axis, and reshape the rest. One size in `shape` may be -1."""
        return self.add("Reshape", value, np.array([0, *shape], np.int64))

    def columns(self, value: str, first: int, count: int) -> str:
        return self.add("Slice", value, *np.array([[first], [first + count], [1]], np.int64))

    def join(self, values: Sequence[str]) -> str:
        return self.add("Concat", *values, axis=1)

    def embed(self, model: onnx.ModelProto, inputs: dict[str, str]) -> dict[str, str]:
        """Feed `inputs` to another model's graph, and return its outputs by their names."""
        prefix = "network/"
        inner = onnx.compose.add_prefix(model, prefix).graph
        for value in inner.input:
            source = inputs[value.name.removeprefix(prefix)]
            self._proto.node.append(helper.make_node("Identity", [source], [value.name]))
        self._proto.node.extend(inner.node)
        self._proto.initializer.extend(inner.initializer)
        return {value.name.removeprefix(prefix): value.name for value in inner.output}

    def define(self, name: str, value: str) -> None:
        """Give a value to a name that is in use already. ONNX wants each node after its inputs,
        so the nodes that depend on the name move to the end."""
        waiting, early, late = {name}, [], []
        for node in self._proto.node:
            if waiting.isdisjoint(node.input):
                early.append(node)
            else:
                late.append(node)
                waiting.update(node.output)
        del self._proto.node[:]
        self._proto.node.extend([*early, helper.make_node("Identity", [value], [name]), *late])

    def model(self) -> onnx.ModelProto:
        model = helper.make_model(
            self._proto,
            producer_name="paceline",
            ir_version=IR_VERSION,
            opset_imports=[helper.make_opsetid("", OPSET)],
        )
        onnx.checker.check_model(model)
        return model

    def _constant(self, value: Any) -> str:
        name = f"constant_{len(self._proto.initializer)}"
        self._proto.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name


def _batched(name: str, dtype: DTypeLike, shape: Dimensions) -> onnx.ValueInfoProto:
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    sizes = [size if isinstance(size, str) else int(size) for size in shape]
    return helper.make_tensor_value_info(name, kind, ["batch", *sizes])
