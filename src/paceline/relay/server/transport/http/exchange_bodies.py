"""The JSON of /v1/exchange. Observations and actions are flat arrays, as in paceline.h."""

from typing import Annotated, Any, Literal, NotRequired

from pydantic import Field, create_model
from typing_extensions import TypedDict

from paceline.acting.c.arrays import context_size, observation_size
from paceline.data.decisions import RULE_VERSION
from paceline.data.model_spec import ModelSpec
from paceline.relay.server.transport.http.bodies import (
    Bit,
    Body,
    Id,
    Number,
    RewardRequest,
    list_of,
)
from paceline.wire.codec import LARGEST_COUNT
from paceline.wire.protocol import LARGEST_NUMBER

SIDES = ("released", "candidate", "latest", "rule")  # in the order of Side

Count = Annotated[int, Field(ge=0, le=LARGEST_COUNT)]
Seconds = Annotated[float, Field(ge=0, le=LARGEST_NUMBER)]
Share = Annotated[float, Field(ge=0, le=1)]
Total = Annotated[float, Field(ge=-(LARGEST_NUMBER**2), le=LARGEST_NUMBER**2)]


class Score(Body):
    side: Literal["released", "candidate", "latest", "rule"]
    total: Total
    age: Seconds


class AgedReward(RewardRequest):
    age: Seconds = 0


class ExchangeReply(Body):
    """Each list has an entry for each side: released, candidate, latest and rule."""

    intake: Literal["taken", "crowded", "full", "finished"]
    run: str
    from_scratch: bool
    versions: list[int]
    shares: list[float]
    decision_shares: list[float]
    trial: int
    block_steps: int
    most_steps: int
    whole_episodes: bool


def exchange_request(spec: ModelSpec) -> type[Body]:
    """The type of a request for one policy. Steps are many, so they are dicts and not models."""
    most, choices = observation_size(spec), spec.actions.logits
    fewest = context_size(spec) if spec.scores_rows else most
    seen = {
        "observation": list_of(Number, fewest, most),
        "mask": NotRequired[list_of(Bit, 0 if spec.scores_rows else choices, choices) | None],
    }
    remembered = {"memory": list_of(Number, spec.rnn_size, spec.rnn_size)} if spec.rnn_size else {}
    numbers = list_of(Number, spec.actions.width, spec.actions.width)
    chosen = _optional(sample=numbers, log_probability=Number, action=numbers)
    step = _dict("Step", seen | remembered | chosen | _optional(version=Count), reward=Number)
    episode = _dict(
        "Episode",
        _optional(first_step=Count, total=Total, final=_dict("Final", seen | remembered)),
        episode=Count,
        steps=list_of(step, 1, None),
        ending=Literal["open", "terminated", "truncated"],
    )
    decision = _dict(
        "LocalDecision",
        seen | chosen | _optional(chances=list_of(Share | None, 4, 4), age=Seconds),
        id=Id,
        side=Literal[SIDES],
        versions=list_of(Annotated[int, Field(ge=RULE_VERSION, le=LARGEST_COUNT)], 4, 4),
        shares=list_of(Share, 4, 4),
    )
    lists = {"episodes": episode, "scores": Score, "decisions": decision, "rewards": AgedReward}
    fields: Any = {name: (list_of(item, 0, None), []) for name, item in lists.items()}
    return create_model(
        "ExchangeRequest",
        __base__=Body,
        client=(Annotated[str, Field(min_length=1, max_length=64)], ...),
        sequence=(Count, 0),
        has_rule=(bool, False),
        trial=(Count, 0),
        open_age=(Seconds | None, 0),
        unsent_age=(Seconds | None, None),
        **fields,
    )


def _optional(**fields: Any) -> dict[str, Any]:
    return {name: NotRequired[kind] for name, kind in fields.items()}


def _dict(name: str, fields: dict[str, Any], **more: Any) -> Any:
    return TypedDict(name, more | fields)  # type: ignore[operator]
