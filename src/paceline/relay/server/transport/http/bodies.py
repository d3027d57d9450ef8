"""The JSON of requests and replies. Their types follow from a policy's spaces, so one description
checks a request, names the field at fault, and makes /openapi.json."""

import reprlib
from typing import Annotated, Any, Literal, NotRequired

import numpy as np
from gymnasium import spaces
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    RootModel,
    Tag,
    ValidationError,
    create_model,
)
from typing_extensions import TypedDict

from paceline.data.model_spec import ModelSpec
from paceline.data.spaces import MASK_KEY
from paceline.data.spaces.candidates import has_sequence, observation_leaves
from paceline.data.spaces.columns import Categories, Columns
from paceline.data.spaces.tree import CANDIDATES_KEY, Leaf, Space, assemble
from paceline.wire.protocol import LARGEST_NUMBER, LONGEST_ID, MOST_METRICS

_MOST_FAULTS, _FAULTS_NAMED = 1000, 3
_BY_NAME, _IN_ORDER = "<by name>", "<in order>"

Id = Annotated[str, Field(min_length=1, max_length=LONGEST_ID, description="printable characters")]
Number = Annotated[float, Field(ge=-LARGEST_NUMBER, le=LARGEST_NUMBER, allow_inf_nan=False)]
Bit = Literal[0, 1, False, True]
SideName = Literal["rule", "released", "candidate", "latest", "recorded"]


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class RewardRequest(Body):
    id: Id
    reward: Number
    metrics: Annotated[dict[str, Number], Field(max_length=MOST_METRICS)] | None = None


class Stored(Body):
    """The server has written the request to its disk."""


class Refusal(Body):
    detail: str


class Bodies:
    """The types that depend on one policy's spaces."""

    def __init__(self, spec: ModelSpec) -> None:
        choices = spec.actions.logits
        observation = _type_of(spec.observations.space, "Observation", choices)
        action = _type_of(spec.actions.space, "Action")
        mask = list_of(Bit, 1 if spec.observations.candidates else choices, choices)
        situation = {"id": Id, "observation": observation, "mask": (mask | None, None)}
        self.decide = _body("DecideRequest", **situation, rule_action=(action | None, None))
        chance = Annotated[float, Field(gt=0, le=1)] | None
        record = _body("Record", **situation, action=action, probability=(chance, None))
        records = Annotated[list[record], Field(fail_fast=True)]  # type: ignore[valid-type]
        self.record = create_model("RecordRequest", __base__=RootModel[records])
        answer = {"action": action, "probability": float | None, "version": int, "side": SideName}
        self.answer = _body("Answer", **answer)
        self.found = _body(
            "Decision",
            **situation,
            **answer,
            time=Annotated[str, Field(json_schema_extra={"format": "date-time"})],
            state=Literal["waiting", "rewarded", "defaulted", "conflicting"],
            reward=float | None,
            metrics=dict[str, float],
        )


def describe_faults(error: ValidationError) -> str:
    """The first few faults of a request, each with its field, such as `observation.user[2]`."""
    if error.error_count() > _MOST_FAULTS:  # listing them would take seconds
        return f"body: It has {error.error_count():,} keys that are unknown or have a wrong value."
    lines = []
    for fault in error.errors(include_url=False, include_input=False)[:_FAULTS_NAMED]:
        path = (key for key in fault["loc"] if key not in (_BY_NAME, _IN_ORDER))
        field = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path)
        message = "There is no such key" if fault["type"] == "extra_forbidden" else fault["msg"]
        name = reprlib.repr(field) if len(field) > 200 else field.removeprefix(".") or "body"
        lines.append(f"{name}: {message.replace(' after validation', '')}.")
    return " ".join(lines)


def to_json(value: Any) -> Any:
    """A value of a space, made of the types that JSON has."""
    if isinstance(value, dict):
        return {str(key): to_json(part) for key, part in value.items()}
    if isinstance(value, tuple):
        return [to_json(part) for part in value]
    if not isinstance(value, np.ndarray):
        return value
    # By way of text, the float32 nearest to 0.1 comes out as 0.1 and not as 0.10000000149.
    return (value.astype(str).astype(float) if value.dtype == np.float32 else value).tolist()


def situation_of(spec: ModelSpec, step: Any) -> dict[str, Any]:
    """A step's observation and mask, as a request gives them. Forbidden candidates are not stored,
    so they come back as zeros, or not at all if no legal one follows."""
    layout, mask = spec.observations, step["masks"].astype(int)
    values = {}
    for part in layout.parts:
        space, flat = part.leaf.space, step[part.field][part.columns]
        if part.codes is not None:
            flat = part.codes[flat > 0]
        is_whole = space.dtype.kind != "f" and (flat == np.rint(flat)).all()
        value = (flat.astype(int) if is_whole else flat).reshape(space.shape)
        if isinstance(space, Categories):
            value = space.labels[int(value)]
        elif isinstance(space, Columns):
            value = dict(zip(space.names, to_json(value), strict=True))
        values[part.leaf.path] = value
    if has_sequence(layout.space):
        mask = np.trim_zeros(mask, "b")
        values[CANDIDATES_KEY,] = values[CANDIDATES_KEY,][: len(mask)]
    leaves = (values.get(leaf.path) for leaf in observation_leaves(layout.space))
    observation = to_json(assemble(layout.space, leaves))
    if layout.has_mask:
        del observation[MASK_KEY]
    return {"observation": observation, "mask": mask.tolist() or None}


def _body(name: str, **fields: Any) -> type[Body]:
    """Each of the `fields` is a type, or a type and a default."""
    declared: Any = {key: f if isinstance(f, tuple) else (f, ...) for key, f in fields.items()}
    return create_model(name, __base__=Body, **declared)


def _type_of(space: Space, name: str, most_candidates: int = 0) -> Any:
    """The JSON type of a space's values. A Box's bounds are not enforced, as in training."""
    if isinstance(space, spaces.Dict):
        keys = {str(key): key for key in space.spaces}
        parts: dict[str, Any] = {}
        for text, key in keys.items():
            part = _type_of(space[key], f"{name}_{len(parts)}", most_candidates)
            parts[text] = NotRequired[part] if key == MASK_KEY else part
        typed = TypedDict(name, parts)  # type: ignore[misc]
        if all(isinstance(key, str) for key in keys.values()):
            return typed
        # JSON has only text for keys.
        return Annotated[typed, AfterValidator(lambda value: {keys[k]: value[k] for k in value})]
    if isinstance(space, spaces.Tuple):
        items = (_type_of(part, f"{name}_{i}") for i, part in enumerate(space.spaces))
        return tuple[*items]  # type: ignore[valid-type]
    if isinstance(space, spaces.Sequence):
        return list_of(_type_of(space.feature_space, name), 1, most_candidates)
    if isinstance(space, Categories):
        return Literal[space.labels]
    if isinstance(space, Columns):
        by_name = TypedDict(name, dict.fromkeys(space.names, Number))  # type: ignore[misc]
        in_order: Any = list_of(Number, len(space.names), len(space.names))
        # Told which form a value has, pydantic reports the faults of that form alone.
        form = Discriminator(lambda value: _BY_NAME if isinstance(value, dict) else _IN_ORDER)
        either = Annotated[by_name, Tag(_BY_NAME)] | Annotated[in_order, Tag(_IN_ORDER)]
        return Annotated[either, form]
    element: Any = Number
    if isinstance(space, spaces.MultiBinary) or space.dtype == bool:
        element = Bit
    elif not isinstance(space, spaces.Box):
        counts, lowest = Leaf((), space).categories()
        element = Annotated[int, Field(ge=int(lowest.min()), lt=int((lowest + counts).max()))]
    elif space.dtype == np.uint8:
        element = Annotated[int, Field(ge=0, le=255)]
    for length in reversed(space.shape or ()):
        element = list_of(element, length, length)
    return element


def list_of(element: Any, fewest: int, most: int | None) -> Any:
    return Annotated[list[element], Field(min_length=fewest, max_length=most, fail_fast=True)]
