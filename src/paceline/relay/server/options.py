"""The options that a server has besides those of any run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, field_validator

from paceline.errors import OptionError
from paceline.options import ENDLESS, OpponentOptions, OptionGroup, WorkerOptions, option
from paceline.runtime.nesting import read_json
from paceline.training.options import Options
from paceline.wire.protocol import (
    BLOCK_STEPS,
    LARGEST_NUMBER,
    MOST_METRICS,
    RelayError,
    check_metric_name,
)

_SAFE_CANARY = 0.2
_DECISIONS_MB = 1024.0  # the cap on a recording that the user has not asked for


class SpaceOptions(OptionGroup):
    """The spaces"""

    spaces_from: str | None = option(None, "take the spaces from this environment")
    obs_dim: int | None = option(None, "or: observations are this many numbers", ge=1, le=2**20)
    act_dim: int | None = option(None, "with this many choices, or controls", ge=1, le=2**20)
    discrete: bool = option(True, "whether act_dim counts choices, or controls from -1 to 1")


class ListenOptions(OptionGroup):
    """Listening"""

    address: str = option("127.0.0.1:50051", "HOST:PORT to listen on; port 0 takes a free one")
    http_address: str | None = option(
        None, "HOST:PORT to serve decisions as JSON, the status page and the metrics on"
    )
    http_hosts: tuple[str, ...] = option(
        (), "further host names that HTTP answers to, such as a proxy's, with commas between"
    )
    metrics_address: str | None = option(None, "HOST:PORT to serve Prometheus metrics on")
    allow_no_token: bool = option(
        False, "start without a token even beyond loopback, or where the run has had one"
    )
    allow_no_tls: bool = option(
        False, "start without TLS even beyond loopback, or where the run has had it"
    )
    tls_cert: Path | None = option(None, "PEM file of the certificate chain, for TLS")
    tls_key: Path | None = option(None, "PEM file of its private key")

    @field_validator("http_hosts", mode="before")
    @classmethod
    def _read_hosts(cls, value: Any) -> Any:
        return value.replace(",", " ").split() if isinstance(value, str) else value


class DecisionOptions(OptionGroup):
    """Decisions by id"""

    default_reward: float | None = option(
        None,
        "the reward of a decision that gets none in time; decisions by id need it",
        ge=-LARGEST_NUMBER,
        le=LARGEST_NUMBER,
    )
    reward_wait: float = option(
        600.0, "seconds for which a decision waits for its reward", gt=0, le=1e8
    )
    guardrails: dict[str, Annotated[float, Field(gt=0)]] = option(
        {},
        "metrics, and how far each one's mean may rise: a dict, or as a flag NAME=MARGIN,...",
        max_length=MOST_METRICS,
    )

    @field_validator("guardrails", mode="before")
    @classmethod
    def _read_guardrails(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        if value.lstrip().startswith("{"):
            return read_json(value)
        words = [] if value.lower() == "none" else value.replace(",", " ").split()
        if not all("=" in word for word in words):
            raise ValueError("each metric needs its margin, as in error=0.002")
        return dict(word.rsplit("=", 1) for word in words)

    @field_validator("guardrails")
    @classmethod
    def _check_guardrails(cls, guardrails: dict[str, float]) -> dict[str, float]:
        for name in guardrails:
            try:
                check_metric_name(name)
            except RelayError as error:
                raise ValueError(str(error).rstrip(".")) from None
        return guardrails


class IntakeOptions(OptionGroup):
    """Taking in experience"""

    reward_window: int = option(
        256, "how many of an episode's latest actions can still be rewarded", ge=1, le=100_000
    )
    queue_steps: int = option(
        100_000, "most steps of each policy that wait for the learner", chosen=True, ge=1
    )
    max_message_mb: float = option(16.0, "largest request, in MiB", ge=0.01, le=1024)
    record: bool = option(
        False, "save received steps as Parquet, in episodes/; default_reward turns it on, capped"
    )
    max_record_mb: float | None = option(
        None, "most MiB of recorded steps; the oldest files make way", ge=0.01
    )
    max_log_mb: float | None = option(
        None, "most MiB of progress.txt, run.log and events; the oldest lines make way", ge=0.01
    )

    @property
    def max_message_bytes(self) -> int:
        return int(self.max_message_mb * 2**20)


class ReleaseOptions(OptionGroup):
    """Releases"""

    canary: float = option(
        1.0,
        "share of traffic that tries new versions; 1 releases every update at once; 0.2 with a "
        "rule, init_from or guardrails",
        ge=0,
        le=1,
    )
    auto_promote: bool = option(
        False,
        "release a candidate once a test finds it better; on with a rule, init_from or guardrails",
    )
    block_steps: int = option(
        BLOCK_STEPS, "a longer episode is assigned and scored in blocks this long", ge=1, le=10**9
    )

    def protecting(self) -> Self:
        """These options, with the defaults of a run that has something to protect."""
        options = self.with_defaults(canary=_SAFE_CANARY)
        return options.with_defaults(auto_promote=0 < options.canary < 1)

    def check_releases(self) -> None:
        if self.auto_promote and not 0 < self.canary < 1:
            raise OptionError(
                f"auto_promote compares a candidate with the released policy, so both must play, "
                f"and canary cannot be {self.canary:g}. Give a share such as 0.1."
            )


class ServeOptions(
    Options, ReleaseOptions, DecisionOptions, IntakeOptions, ListenOptions, SpaceOptions
):
    """All the options of a server."""

    remote: ClassVar[bool] = True

    steps: int = option(1_000_000, "steps to learn from in all; none for no end", ge=1)
    # The default is high: agents never wait for new weights, and hold steps back for late rewards.
    max_lag: int = option(
        64, "how many versions old the data may be; older is dropped, but by sac and dqn", ge=0
    )
    max_episode_steps: int | None = option(
        None, "vpg: the longest episode taken; also truncates episodes in evaluation", ge=1
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        endless = "steps" in values and str(values["steps"]).lower() == "none"
        return super().parse({**values, "steps": ENDLESS} if endless else values)

    def check_releases(self) -> None:
        super().check_releases()
        if self.guardrails and self.default_reward is None:
            raise OptionError(
                "guardrails are metrics of rewards by id, so they need default_reward too."
            )
        if self.guardrails and self.canary == 1:
            raise OptionError(
                "With canary=1 every update is released at once, so guardrails could stop nothing. "
                "Give a share such as 0.2."
            )

    def with_service_defaults(self) -> Self:
        """These options, with the defaults that follow from the others."""
        options = self
        if self.init_from is not None or self.guardrails or self.auto_promote:
            options = options.protecting()
        if self.default_reward is not None:
            options = options.with_defaults(steps=ENDLESS)
            if "record" not in self.model_fields_set:
                options = options.with_defaults(record=True, max_record_mb=_DECISIONS_MB)
        return options


# These options are never stored: a restart must not open a port or drop TLS because a file says so.
LISTENING = tuple(ListenOptions.model_fields)
SPACE_SOURCES = tuple(SpaceOptions.model_fields)
# A server accepts and ignores these options, so that `train` and `serve` can share one file.
LOCAL_ONLY = (*WorkerOptions.model_fields, *OpponentOptions.model_fields, "baseline")
