"""Test vectors: what Python does on some observations, for checking a port to another language."""

import json
from typing import Any

import numpy as np

from paceline.acting.c.arrays import actions_of, context_size, observations_of
from paceline.acting.policy_file import PolicyState
from paceline.data.model_spec import ModelSpec
from paceline.data.spaces.tree import Leaf
from paceline.data.steps import ONE_ROW, StepTable
from paceline.data.weights import FEATURE_LIMIT, Scaling

_CASES, _FEWEST_CASES, _MOST_NUMBERS = 32, 4, 200_000


def make_vectors(policy: PolicyState, count: int | None = None, seed: int = 0) -> str:
    """JSON with a case on each line. For a recurrent policy, the cases are one episode."""
    spec, sampler, random = policy.spec, policy.make_sampler(), np.random.default_rng(seed)
    inputs = spec.observations.features + spec.observations.pixels
    count = count or int(np.clip(_MOST_NUMBERS // inputs, _FEWEST_CASES, _CASES))
    step, lines = StepTable(spec, 1), []
    for number in range(count):
        # Some observations lie so far out that the normaliser clips them.
        _draw_observation(
            step, policy.weights.scaling, FEATURE_LIMIT if number % 8 == 7 else 1, random
        )
        mask, case = _draw_mask(spec, random, masked=number % 2 == 1), dict[str, Any]()
        observation = observations_of(spec, step.records)[0]
        step.masks[0] = np.pad(mask, (0, spec.actions.logits - len(mask)))
        if spec.scores_rows:
            case["rows"] = len(mask)
            observation = observation[: context_size(spec) + len(mask) * spec.candidate_rows.width]
        case = {"observation": _floats(observation), **case}
        case["mask"] = None if mask.all() else mask.astype(int).tolist()
        if spec.rnn_size:
            case["memory"] = _floats(step.inputs.rnn_state[0])
        stream = np.array([random.integers(2**32)], np.uint64)
        memory = sampler.sample(step, ONE_ROW, stream, mode=True)
        case["action"] = _floats(actions_of(spec.actions, step.actions)[0])
        if spec.actions.logits:
            case["probabilities"] = _floats(sampler.probabilities(step)[: len(mask)])
        case["random"] = int(stream[0])
        sampler.sample(step, ONE_ROW, stream, mode=False)
        case["sampled_action"] = _floats(actions_of(spec.actions, step.actions)[0])
        case["log_probability"] = _floats(step.records["log_probs"])[0]
        if memory is not None:
            step.inputs.rnn_state[:], case["next_memory"] = memory, _floats(memory[0])
        lines.append(json.dumps(case))
    return '{"cases": [\n' + ",\n".join(lines) + "\n]}\n"


def _draw_observation(
    step: StepTable, scaling: Scaling, reach: float, random: np.random.Generator
) -> None:
    """Numbers lie around the mean that training saw, by `reach` times their deviation."""
    spec = step.spec
    for part in spec.observations.parts:
        leaf, columns = part.leaf, np.r_[part.columns]
        if part.codes is not None:
            counts, lowest = leaf.categories()
            values = (lowest + random.integers(counts))[part.elements] == part.codes
        elif part.is_image:
            low, high = leaf.bounds().astype(int)
            values = random.integers(low, high + 1)
        else:
            if spec.scores_rows and part is spec.observations.parts[-1]:  # rows share a scaling
                columns = columns[0] + (columns - columns[0]) % spec.candidate_rows.width
            noise = reach * random.standard_normal(leaf.size)
            values = _fitted(leaf, scaling.shift[columns] + noise / scaling.scale[columns])
        step.records[part.field][0, part.columns] = values


def _fitted(leaf: Leaf, values: Any) -> Any:
    """Whole numbers also keep to their bounds, so that a port can store them in their own type."""
    return values if leaf.space.dtype.kind == "f" else np.clip(np.rint(values), *leaf.bounds())


def _draw_mask(spec: ModelSpec, random: np.random.Generator, masked: bool) -> Any:
    branches = spec.actions.branches
    sizes = random.integers(branches) + 1 if spec.scores_rows else branches
    mask = random.random(sizes.sum()) < (0.6 if masked else 1)
    mask[sizes.cumsum() - 1 - random.integers(sizes)] = True
    return mask


def _floats(values: Any) -> list[float]:
    """By way of text, the float32 nearest to 0.1 comes out as 0.1 and not as 0.10000000149."""
    return list(map(float, np.asarray(values, np.float32).astype(str)))
