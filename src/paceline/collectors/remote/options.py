"""The options of a server: those of any run, and its own."""

from pathlib import Path
from typing import ClassVar

from paceline.config import Options, _option


class ServeOptions(Options):
    remote: ClassVar[bool] = True

    # Agents never wait, and hold steps back for late rewards, so old data is the usual case.
    max_lag: int = _option(64, "how many versions old the data may be; older is dropped", ge=0)
    max_episode_steps: int | None = _option(
        None, "vpg: the longest episode taken; also truncates episodes in evaluation", ge=1
    )
    reward_window: int = _option(
        256, "how many of an episode's latest actions can still be rewarded", ge=1, le=100_000
    )
    queue_steps: int = _option(
        100_000, "most steps of each policy that wait for the learner", chosen=True, ge=1
    )
    max_message_mb: float = _option(16.0, "largest request, in MiB", ge=0.01, le=1024)
    record: bool = _option(False, "save received steps as Parquet, in the run's episodes/ folder")

    address: str = _option("127.0.0.1:50051", "HOST:PORT to listen on; port 0 takes a free one")
    metrics_address: str | None = _option(None, "HOST:PORT to serve Prometheus metrics on")
    allow_no_token: bool = _option(False, "listen beyond loopback even without a token")
    tls_cert: Path | None = _option(None, "PEM file of the certificate chain, for TLS")
    tls_key: Path | None = _option(None, "PEM file of its private key")

    spaces_from: str | None = _option(None, "take the spaces from this environment")
    obs_dim: int | None = _option(None, "or: observations are this many numbers", ge=1, le=2**20)
    act_dim: int | None = _option(None, "with this many choices, or controls", ge=1, le=2**20)
    discrete: bool = _option(True, "whether act_dim counts choices, or controls from -1 to 1")


# Never stored: a restart must not open a port, or leave out TLS, because a file said so.
LISTENING = ("address", "metrics_address", "allow_no_token", "tls_cert", "tls_key")
SPACE_SOURCES = ("spaces_from", "obs_dim", "act_dim", "discrete")
# Taken, so that one file of options serves `train` and `serve`, but of no effect.
LOCAL_ONLY = ("actors", "learners", "ray_address", "actor_timeout", "max_restarts")
