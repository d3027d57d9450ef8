"""The steps that a server has taken and not yet learned from, across a restart."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from paceline.data.model_spec import ModelSpec
from paceline.data.sample_batch import SampleBatch
from paceline.relay.server.intake.endpoint import LONGEST_FRAGMENT
from paceline.wire import relay_pb2 as pb
from paceline.wire.codec import decode_fragments, encode_fragments
from paceline.wire.protocol import FragmentConfig

# Stored steps were checked under the options of their day, which may have changed since.
_ANY_FRAGMENTS = FragmentConfig(0, LONGEST_FRAGMENT, False, 0, 0)
_PIECE_BYTES = 1 << 20  # small uploads are stored together, in pieces of about this size

Queued = dict[str, list[SampleBatch]]  # by policy, oldest first


class Upload(NamedTuple):
    """One client's steps. They are stored as on the wire, whose format stays the same."""

    policy: str
    client: str
    sequence: int  # 0 where the server acted
    batch: SampleBatch

    def encode(self) -> bytes:
        caller = pb.Caller(policy=self.policy, client=self.client, sequence=self.sequence)
        fragments = encode_fragments(self.batch) if len(self.batch) else None
        return pb.ExchangeRequest(caller=caller, fragments=fragments).SerializeToString()

    @classmethod
    def decode(cls, data: bytes, specs: Mapping[str, ModelSpec]) -> "Upload":
        request = pb.ExchangeRequest.FromString(data)
        caller, spec = request.caller, specs[request.caller.policy]
        if request.HasField("fragments"):
            batch = decode_fragments(request.fragments, spec, _ANY_FRAGMENTS)
        else:  # all of its steps had expired
            batch = SampleBatch.of_episodes(np.zeros(0, spec.step_type), np.zeros(0, np.intp))
        return cls(caller.policy, caller.client, caller.sequence, batch)


class Backlog:
    """The part of a checkpoint that holds the queues, as they were at a mark in the journal.

    Those queues and the journal's later entries are all that the checkpoint has not learned.
    """

    def __init__(self) -> None:
        self.mark = 0
        self._pieces: list[Any] = []
        self._look: Callable[[], tuple[int, Queued]] | None = None

    def restored(self) -> Iterator[bytes]:
        """The queues of the checkpoint, as encoded uploads."""
        return (piece.tobytes() for piece in self._pieces)

    def follow(self, look: Callable[[], tuple[int, Queued]]) -> None:
        """From now on, `look` gives a new mark and the queues for each checkpoint."""
        self._look, self._pieces = look, []

    def describe(self) -> dict[str, Any]:
        pieces = self._pieces
        if self._look:
            self.mark, queued = self._look()
            pieces = [
                np.frombuffer(Upload(policy, "", 0, piece).encode(), np.uint8)
                for policy, batches in queued.items()
                for piece in _joined(batches)
            ]
        return {"mark": self.mark, "queued": pieces}

    def restore(self, saved: Mapping[str, Any]) -> None:
        self.mark, self._pieces = int(saved["mark"]), list(saved["queued"])


def _joined(batches: list[SampleBatch]) -> Iterator[SampleBatch]:
    start = size = 0
    for stop, batch in enumerate(batches, 1):
        size += batch.steps.nbytes
        if size >= _PIECE_BYTES or stop == len(batches):
            yield SampleBatch.join(batches[start:stop])
            start, size = stop, 0
