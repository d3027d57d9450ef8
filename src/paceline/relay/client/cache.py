"""The last released policy, on an agent's own disk."""

import logging

import filelock
import numpy as np
from google.protobuf.message import DecodeError

from paceline.acting.policy_file import KIND, PolicyState
from paceline.data.storage import PathLike, read_tree, reading, write_tree, writing
from paceline.errors import FileError
from paceline.runtime.files import delete_file, despite_readers
from paceline.runtime.paths import user_path
from paceline.wire import relay_pb2 as pb
from paceline.wire.codec import encode_weights

log = logging.getLogger("paceline.agent")


class PolicyCache:
    """An ordinary policy file, which also holds the rest of the server's JoinReply."""

    def __init__(self, path: PathLike) -> None:
        self.path = user_path(path).absolute()
        if self.path.exists() and not self.path.is_file():
            raise FileError(f"cache must name a file, and {self.path} is a folder, pipe or device.")
        with writing(self.path.parent):
            self.path.parent.mkdir(parents=True, exist_ok=True)
        self._lock = filelock.FileLock(f"{self.path}.lock", timeout=5)  # processes may share it
        self._unusable = False

    def read(self) -> pb.JoinReply:
        tree = read_tree(self.path, KIND)
        with reading(self.path, "cache"):
            try:
                joined = pb.JoinReply.FromString(tree["joined"].tobytes())
            except DecodeError as error:
                raise ValueError(error) from None
            policy = PolicyState.rebuild(tree["policies"][joined.policy])
        joined.weights.CopyFrom(encode_weights(policy.weights))
        return joined

    def makes_way_for(self, run: str) -> bool:
        """Whether the file has been deleted, or another agent has since stored `run` in it."""
        try:
            return not self.path.exists() or self.read().run == run
        except FileError:
            return False

    def reject(self, reason: object) -> None:
        """Warn that the file is unusable. The next `write` keeps it, under another name."""
        self._unusable = True
        log.warning("The cache %s is not used: %s", self.path, reason)

    def clear(self) -> None:
        """Delete the file, since no policy is released: the rule is."""
        with writing(self.path), self._lock:
            self._set_aside_if_unusable()
            delete_file(self.path)

    def write(self, joined: pb.JoinReply, policy: PolicyState) -> None:
        """Store the policy and `joined`, which is the server's JoinReply without its weights."""
        tree = {
            "policies": {joined.policy: policy.describe()},
            "max_episode_steps": None,
            "joined": np.frombuffer(joined.SerializeToString(), np.uint8),
        }
        with writing(self.path), self._lock:
            self._set_aside_if_unusable()
            write_tree(self.path, KIND, tree)

    def _set_aside_if_unusable(self) -> None:
        if self._unusable and self.path.exists():
            despite_readers(self.path.replace, f"{self.path}.unusable")
        self._unusable = False
