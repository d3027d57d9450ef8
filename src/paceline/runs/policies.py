"""Reading a policy from a file, a checkpoint or a run folder."""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from paceline.acting.players import RANDOM, OpenPlayer
from paceline.acting.policy import Policy, file_of
from paceline.acting.policy_file import KIND, PolicyFile
from paceline.data.decisions import RULE_VERSION
from paceline.data.storage import DamagedFileError, PathLike, check_format, read_tree, reading
from paceline.errors import FileError, OptionError
from paceline.runs.folder import CHECKPOINT, RunFolder
from paceline.runtime.imports import Reference
from paceline.runtime.paths import user_path

RELEASE_HISTORY = "history.json"


class RuleIsReleasedError(FileError):
    """A server's folder stands for its release, and that is the user's rule."""


def load(path: PathLike, *, model: str | Callable[..., Any] | None = None) -> Policy:
    """Read a trained policy.

    Args:
        path: A policy file, a checkpoint, or a run folder. A run folder gives its latest policy,
            and a server's folder gives the policy that the server has released.
        model: Only for a policy that was trained with your own model: that model again, as a
            callable or as "module:name". A policy file never decides what code is imported.
    """
    return Policy(read_policy(path, model))


def read_policy(path: PathLike, model: str | Callable[..., Any] | None = None) -> PolicyFile:
    """What `load` reads, as data, with no networks built."""
    file = user_path(path)
    if releases := sorted(RunFolder(file).releases.glob("policy=*")):
        parts = [_read_release(folder, model) for folder in releases]
        policies = {name: policy for part in parts for name, policy in part.policies.items()}
        return PolicyFile(policies, parts[0].max_episode_steps, parts[0].seen)
    if file.is_dir():
        file = RunFolder(file).policy
    folder = RunFolder.around(file)
    if not file.is_file():
        if file.absolute() in (folder.policy, folder.best):  # a server deletes these for a rule
            for policy in folder.releases.glob("policy=*"):
                _read_release(policy, model)
        fix = _other_copy(folder, file) or " Name a run folder or a .safetensors file."
        raise FileError(f"There is no policy at {file}.{fix}")
    try:
        tree = read_tree(file, KIND, CHECKPOINT)
        if "learners" in tree:
            if "max_episode_steps" not in tree and folder.config.exists():  # an older checkpoint
                limit = folder.read_config().values.get("max_episode_steps")
                tree["max_episode_steps"] = limit if isinstance(limit, int) else None
            with reading(file, CHECKPOINT):
                tree = _policy_tree(tree)
        return PolicyFile.rebuild(tree, file, model)
    except DamagedFileError as error:
        raise DamagedFileError(f"{error}{_other_copy(folder, file)}") from None


def load_player(player: object) -> OpenPlayer:
    """Turn a player as the user gave it into a PolicyFile, a function, or RANDOM."""
    if names_code(player):
        player = Reference.parse(str(player)).load()
    if isinstance(player, str | os.PathLike):
        return RANDOM if player == RANDOM else read_policy(player)
    if isinstance(player, Policy):
        return file_of(player)
    if isinstance(player, PolicyFile) or callable(player):
        return player
    raise OptionError(
        f'A {type(player).__name__} is not a player. Give a Policy, the path of one, "random", or '
        "a function from an observation to an action."
    )


def names_code(player: object) -> bool:
    """Whether a player is given as "module:name"."""
    # No separator follows the last colon, as one does in C:\runs\old, which need not exist.
    is_like_code = isinstance(player, str) and re.search(r":[^:/\\]*$", player)
    return bool(is_like_code) and not os.path.exists(str(player))


def release_file(folder: Path, version: int) -> Path:
    """The file of one version, in the `folder` where a server keeps one policy's releases."""
    return folder / f"version-{version}.safetensors"


def _read_release(folder: Path, model: str | Callable[..., Any] | None) -> PolicyFile:
    while True:
        version = _released_version(folder)
        if version == RULE_VERSION:
            raise RuleIsReleasedError(
                f"The server of {folder.parents[1]} has no released policy: its release is the "
                "agents' rule, until a policy beats that in a trial or is promoted by hand. To get "
                f"the untested latest version, name a file in {folder.parents[1] / 'checkpoints'}."
            )
        try:
            return PolicyFile.read(release_file(folder, version), model)
        except FileError:
            if _released_version(folder) == version:  # else a newer one was just released
                raise


def _released_version(folder: Path) -> int:
    history = folder / RELEASE_HISTORY
    try:
        with reading(history, "history of releases"):
            index = json.loads(history.read_bytes())
            check_format(history, index["format"])
            return int(index["releases"][-1])
    except FileError as error:
        raise type(error)(
            f"{error} So it is not known which version the server released. Name a policy file "
            f"instead, such as one of the version-N.safetensors in {folder}."
        ) from None


def _other_copy(folder: RunFolder, file: Path) -> str:
    """For an error about `file`: a sentence that names a good checkpoint, if any."""
    with suppress(FileError):
        if good := folder.read_checkpoint(lambda _: None):
            rewritten = file.absolute() in (folder.policy, folder.best)
            again = " Resuming the run writes this file again." if rewritten else ""
            return f" The checkpoint {good.path} is whole, and loads as a policy.{again}"
    return ""


def _policy_tree(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's latest policy, as a policy file holds it."""
    weights, masked = checkpoint["requests"][-1], checkpoint["masked"]
    policies = {
        name: {"blueprint": spec, "weights": weights[name], "masked": name in masked}
        for name, spec in checkpoint["blueprints"].items()
    }
    return {"policies": policies} | {n: checkpoint.get(n) for n in ("max_episode_steps", "seen")}
