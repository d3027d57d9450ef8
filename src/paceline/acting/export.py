"""`Policy.act` as one ONNX file: flattening, normaliser, network, masks and action scaling."""

from pathlib import Path

import numpy as np

from paceline.acting.policy_file import Member
from paceline.engines.base import MASKED_LOGIT
from paceline.engines.onnx.graph import Graph
from paceline.engines.onnx.network import network_graph
from paceline.spaces import MASK_KEY, ActionLayout
from paceline.spaces.actions import Part
from paceline.spaces.tree import Leaf, leaves, name_of
from paceline.storage import FORMAT, write_atomically


def export_onnx(member: Member, path: Path) -> None:
    graph, blueprint = Graph(), member.blueprint
    inputs = _read_observation(graph, member)
    mask = _read_mask(graph, member)
    if blueprint.memory_size:
        inputs["memory"] = graph.input("memory", np.float32, [blueprint.memory_size])
    outputs, *memory = graph.embed(network_graph(blueprint, member.weights.parameters), inputs)
    _write_action(graph, blueprint.actions, outputs, mask)
    if memory:
        graph.output("next_memory", memory[0], np.float32, [blueprint.memory_size])
    model = graph.model()
    model.metadata_props.add(key="format", value=str(FORMAT))
    write_atomically(path, model.SerializeToString())


def _read_leaf(graph: Graph, leaf: Leaf) -> str:
    raw = graph.input(name_of(("obs", *leaf.path)), leaf.space.dtype, leaf.space.shape)
    return graph.reshape(raw, [leaf.size])


def _read_observation(graph: Graph, member: Member) -> dict[str, str]:
    features, pixels = [], []
    for part in member.blueprint.observations.parts:
        value = _read_leaf(graph, part.leaf)
        if part.is_image:
            pixels.append(value)
            continue
        if part.codes is not None:
            spread = graph.add("Gather", graph.cast(value, np.int64), part.elements, axis=1)
            value = graph.add("Equal", spread, part.codes)
        features.append(graph.cast(value, np.float32))
    inputs = {"pixels": graph.join(pixels)} if pixels else {}
    if features:
        shift, scale, limit = member.weights.scaling
        scaled = graph.add("Mul", graph.add("Sub", graph.join(features), shift), scale)
        inputs["features"] = graph.add("Min", graph.add("Max", scaled, -limit), limit)
    return inputs


def _read_mask(graph: Graph, member: Member) -> str | None:
    observations, actions = member.blueprint.observations, member.blueprint.actions
    if not actions.logits:
        return None
    if observations.has_mask:
        found = [leaf for leaf in leaves(observations.space) if leaf.path[0] == MASK_KEY]
        return graph.join(_in_action_order(graph, found, actions))
    return graph.input("mask", np.bool_, [actions.logits]) if member.masked else None


def _in_action_order(graph: Graph, masks: list[Leaf], actions: ActionLayout) -> list[str]:
    """A nested mask may order its keys in another way than the action, or leave some out."""
    values = {leaf.path[1:]: graph.cast(_read_leaf(graph, leaf), np.bool_) for leaf in masks}
    any_column = graph.columns(next(iter(values.values())), 0, 1)
    always = graph.add("Or", any_column, np.True_)
    ordered: dict[str, None] = {}
    for part in actions.parts:
        if not part.is_box:
            path = part.leaf.path
            own = [v for at, v in values.items() if at[: len(path)] == path[: len(at)]]
            width = actions.branches[part.columns].sum()
            ordered |= dict.fromkeys(own or [graph.add("Tile", always, np.array([1, width]))])
    return list(ordered)


def _write_action(graph: Graph, actions: ActionLayout, outputs: str, mask: str | None) -> None:
    logits = graph.columns(outputs, 0, actions.logits) if actions.logits else outputs
    if mask:
        logits = graph.add("Where", mask, logits, np.float32(MASKED_LOGIT))
    firsts = actions.branches.cumsum() - actions.branches
    for part in actions.parts:
        if not part.is_box:
            spans = zip(firsts[part.columns], actions.branches[part.columns], strict=True)
            best = [graph.add("ArgMax", graph.columns(logits, *span), axis=1) for span in spans]
            value = graph.join(best)
        else:
            first = actions.logits + part.columns.start - len(actions.branches)
            value = graph.columns(outputs, first, part.leaf.size)
        space = part.leaf.space
        value = graph.reshape(graph.cast(_decode(graph, part, value), space.dtype), space.shape)
        graph.output(name_of(("action", *part.leaf.path)), value, space.dtype, space.shape)


def _decode(graph: Graph, part: Part, flat: str) -> str:
    centre, spread, low, high = part.mapping
    value = graph.add("Add", graph.add("Mul", graph.cast(flat, float), spread), centre)
    if part.whole_numbers:
        value = graph.add("Round", value)
    return graph.add("Min", graph.add("Max", value, low), high)
