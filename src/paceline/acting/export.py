"""A policy's `act`, `probabilities` and `value` as one ONNX file, from raw observations on."""

from pathlib import Path
from typing import cast

import numpy as np
from gymnasium import spaces

from paceline.acting.policy_file import PolicyState
from paceline.data.spaces import MASK_KEY, ActionLayout
from paceline.data.spaces.actions import Part
from paceline.data.spaces.observations import Part as ObservationPart
from paceline.data.spaces.tree import Leaf, leaves, name_of
from paceline.data.storage import FORMAT, write_atomically
from paceline.engines.base import Floats
from paceline.engines.distributions import distribution_of
from paceline.engines.onnx.choices import Choices
from paceline.engines.onnx.graph import Graph
from paceline.engines.onnx.network import network_graph
from paceline.engines.ties import tie_weight


def export_onnx(policy: PolicyState, path: Path) -> None:
    graph = Graph()
    if policy.spec.scores_rows:
        _add_choice_of_row(graph, policy)
    else:
        _add_action(graph, policy)
    model = graph.model()
    model.metadata_props.add(key="format", value=str(FORMAT))
    write_atomically(path, model.SerializeToString())


def _add_action(graph: Graph, policy: PolicyState) -> None:
    spec = policy.spec
    inputs = _read_observation(graph, policy)
    mask = _read_mask(graph, policy)
    if spec.rnn_size:
        inputs["memory"] = graph.input("memory", np.float32, [spec.rnn_size])
    results = _add_network(graph, policy, inputs | {"action": "executed"})
    flat = distribution_of(spec).export_mode(graph, spec.actions, results["outputs"], mask)
    _write_action(graph, spec.actions, flat)
    if spec.critics.reads_action and "value" in results:
        graph.define("executed", _executed(graph, spec.actions, flat))
    if spec.rnn_size:
        graph.output("next_memory", results["next_memory"], np.float32, [spec.rnn_size])
    _write_assessments(graph, policy, results, mask, flat)


def _has_value(policy: PolicyState) -> bool:
    """Whether `Policy.value` gives one."""
    return policy.weights.value_scale is not None and not policy.spec.state_size


def _add_network(graph: Graph, policy: PolicyState, inputs: dict[str, str]) -> dict[str, str]:
    needs_critic = _has_value(policy) and not policy.spec.outputs_values
    return graph.embed(network_graph(policy.spec, policy.weights.parameters, needs_critic), inputs)


def _write_assessments(
    graph: Graph, policy: PolicyState, results: dict[str, str], mask: str | None, flat: str
) -> None:
    """Add the outputs `probabilities` and `value`, as far as the policy has them."""
    spec, weights = policy.spec, policy.weights
    if spec.actions.logits:
        choices = Choices(graph, spec, results["outputs"], mask, flat)
        probabilities = choices.probabilities(_distribution_parameters(policy))
        width = "rows" if spec.scores_rows else spec.actions.logits
        graph.output("probabilities", probabilities, np.float32, [width])
    if _has_value(policy):
        mean, spread = np.array(weights.value_scale, np.float32)
        value = choices.best_value() if spec.outputs_values else results["value"]
        value = graph.add("Add", graph.add("Mul", value, spread), mean)
        graph.output("value", graph.reshape(value, []), np.float32, [])


def _distribution_parameters(policy: PolicyState) -> Floats:
    if policy.spec.layers.rows:
        return policy.weights.parameters[policy.spec.layers.distribution]
    # Only the user's own model knows where they lie among its weights.
    return policy.make_sampler().network.forward(policy.spec.new_inputs(1))[1]


def _add_choice_of_row(graph: Graph, policy: PolicyState) -> None:
    """The action of the candidates model, for any number of rows."""
    spec, scaling = policy.spec, np.array(policy.weights.scaling)
    layout, (*context, candidates) = spec.candidate_rows, spec.observations.parts
    space, name = candidates.leaf.space, name_of(("obs", *candidates.leaf.path))
    rows = graph.input(name, space.dtype, ["rows", *space.shape[1:]])
    rows = graph.cast(graph.per_step(rows, [-1, layout.width]), np.float32)
    features = [graph.per_step(_standardize(graph, rows, scaling[:, layout.context :]), [-1])]
    if layout.context:
        raw = graph.join([_read_features(graph, part) for part in context])
        features.insert(0, _standardize(graph, raw, scaling[:, : layout.context]))
    if spec.observations.has_mask:
        dtype = np.dtype(cast(spaces.Dict, spec.observations.space)[MASK_KEY].dtype)
        mask = graph.cast(graph.input(name_of(("obs", MASK_KEY)), dtype, ["rows"]), np.bool_)
    else:
        mask = graph.input("mask", np.bool_, ["rows"])
    results = _add_network(graph, policy, {"features": graph.join(features), "mask": mask})

    # Among rows with the highest score, choose as `break_ties` does.
    scores = graph.add("Where", mask, results["outputs"], np.float32(-np.inf))
    highest = graph.add("Equal", scores, graph.add("ReduceMax", scores, np.array([1], np.int64)))
    weighted = graph.add("Mul", graph.cast(rows, float), [*map(tie_weight, range(layout.width))])
    totals = graph.add("ReduceSum", weighted, np.array([2], np.int64), keepdims=0)
    row = graph.add("ArgMax", graph.add("Where", highest, totals, -np.inf), axis=1, keepdims=0)
    choices = spec.actions.parts[0].leaf.space
    action = graph.cast(graph.add("Add", row, np.int64(choices.start)), choices.dtype)
    graph.output("action", action, choices.dtype, [])
    flat = graph.cast(graph.reshape(row, [1]), np.float32)
    _write_assessments(graph, policy, results, mask, flat)


def _read_leaf(graph: Graph, leaf: Leaf) -> str:
    raw = graph.input(name_of(("obs", *leaf.path)), leaf.space.dtype, leaf.space.shape)
    return graph.reshape(raw, [leaf.size])


def _read_observation(graph: Graph, policy: PolicyState) -> dict[str, str]:
    features, pixels = [], []
    for part in policy.spec.observations.parts:
        if part.is_image:
            pixels.append(_read_leaf(graph, part.leaf))
        else:
            features.append(_read_features(graph, part))
    inputs = {"pixels": graph.join(pixels)} if pixels else {}
    if features:
        scaling = np.array(policy.weights.scaling)
        inputs["features"] = _standardize(graph, graph.join(features), scaling)
    return inputs


def _read_features(graph: Graph, part: ObservationPart) -> str:
    value = _read_leaf(graph, part.leaf)
    if part.codes is not None:
        spread = graph.add("Gather", graph.cast(value, np.int64), part.elements, axis=1)
        value = graph.add("Equal", spread, part.codes)
    return graph.cast(value, np.float32)


def _standardize(graph: Graph, features: str, scaling: Floats) -> str:
    shift, scale, limit = scaling
    scaled = graph.add("Mul", graph.add("Sub", features, shift), scale)
    return graph.add("Min", graph.add("Max", scaled, -limit), limit)


def _read_mask(graph: Graph, policy: PolicyState) -> str | None:
    observations, actions = policy.spec.observations, policy.spec.actions
    if not actions.logits:
        return None
    if observations.has_mask:
        masks = [leaf for leaf in leaves(observations.space) if leaf.path[0] == MASK_KEY]
        return graph.join(_in_action_order(graph, masks, actions))
    needs_mask = policy.masked or observations.candidates  # it says which rows are padding
    return graph.input("mask", np.bool_, [actions.logits]) if needs_mask else None


def _in_action_order(graph: Graph, masks: list[Leaf], actions: ActionLayout) -> list[str]:
    """The leaves of a nested mask, in the order of the action's branches. The mask's keys may be
    in another order, and a branch that it leaves out gets an all-true mask."""
    by_path = {leaf.path[1:]: graph.cast(_read_leaf(graph, leaf), np.bool_) for leaf in masks}
    true_column = graph.add("Or", graph.columns(next(iter(by_path.values())), 0, 1), np.True_)
    ordered = []
    for part in actions.parts:
        if not part.is_box:
            path, width = part.leaf.path, actions.branches[part.columns].sum()
            covering = [mask for at, mask in by_path.items() if at[: len(path)] == path[: len(at)]]
            ordered += covering or [graph.add("Tile", true_column, np.array([1, width]))]
    return list(dict.fromkeys(ordered))  # one mask may cover several parts of the action


def _write_action(graph: Graph, actions: ActionLayout, flat: str) -> None:
    for part in actions.parts:
        value = graph.columns(flat, part.columns.start, part.leaf.size)
        space = part.leaf.space
        value = graph.reshape(graph.cast(_decode(graph, part, value), space.dtype), space.shape)
        graph.output(name_of(("action", *part.leaf.path)), value, space.dtype, space.shape)


def _executed(graph: Graph, actions: ActionLayout, flat: str) -> str:
    """As `ActionLayout.executed`, for an action of controls alone."""
    columns = []
    for part in actions.parts:
        centre, spread, _, _ = part.mapping
        value = _decode(graph, part, graph.columns(flat, part.columns.start, part.leaf.size))
        value = graph.add("Div", graph.add("Sub", value, centre), np.where(spread, spread, 1))
        columns.append(graph.cast(value, np.float32))
    return graph.join(columns)


def _decode(graph: Graph, part: Part, flat: str) -> str:
    centre, spread, low, high = part.mapping
    value = graph.add("Add", graph.add("Mul", graph.cast(flat, float), spread), centre)
    if part.whole_numbers:
        value = graph.add("Round", value)
    return graph.add("Min", graph.add("Max", value, low), high)
