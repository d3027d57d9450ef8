"""The versions of one policy that a server hands out at one moment."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from paceline.data.weights import Weights
from paceline.wire import relay_pb2 as pb
from paceline.wire.codec import encode_weights


@dataclass(frozen=True)
class ServedVersions:
    """The weights that agents get now. It is replaced whole, so any thread may read it."""

    released: Weights
    candidate: Weights
    latest: Weights
    canary: pb.Canary  # without weights; empty where every update is released at once
    learner_version: int  # as which the learner last had the released weights
    frozen: tuple[int, ...]  # the last few versions that went on playing as the learner moved on

    def __iter__(self) -> Iterator[Weights]:
        return iter((self.released, self.candidate, self.latest))

    def reply_fields(self, released: int | None, held: Collection[int]) -> dict[str, Any]:
        """The fields of a reply, for a client with that released version, and those in all."""
        fields: dict[str, Any] = {}
        if released != self.released.version:
            fields["weights"] = self._messages[self.released.version]
        if held and self.canary.block_steps:
            wanted = self._messages.keys() - {*held, self.released.version}
            fields["canary"] = pb.Canary(weights=[self._messages[version] for version in wanted])
            fields["canary"].MergeFrom(self.canary)
        return fields

    @cached_property
    def _messages(self) -> dict[int, pb.Weights]:
        distinct = {weights.version: weights for weights in self}
        return {version: encode_weights(weights) for version, weights in distinct.items()}
