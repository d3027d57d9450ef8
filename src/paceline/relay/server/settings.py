"""A server's options and spaces, merged from its arguments, a config file, and a resumed run."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from paceline.algorithms import find_algorithm
from paceline.data.storage import PathLike
from paceline.envs.policy_mapping import PolicySpaces
from paceline.envs.task import Task
from paceline.errors import FileError, OptionError
from paceline.options import ENDLESS
from paceline.relay.server.options import LISTENING, LOCAL_ONLY, SPACE_SOURCES, ServeOptions
from paceline.relay.server.policy_spaces import (
    SPACE_KEYS,
    describe_policies,
    find_policies,
    inspect_task,
    spaces_of,
)
from paceline.relay.server.relayrl import read_relayrl
from paceline.relay.server.transport.access import Access
from paceline.runs.config_file import ConfigFile
from paceline.runs.folder import RunFolder, read_given_config
from paceline.runtime.paths import user_path
from paceline.training.initial import read_initial, with_algo_of_initial
from paceline.training.kept_inputs import EarlierRun
from paceline.training.setup import ResolvedRun, is_same_algorithm, resolve
from paceline.wire.protocol import ADMIN_TOKEN_VARIABLE, TOKEN_VARIABLE

# The option names for each of the four ways to give spaces. Spaces in keywords replace a file's.
_WAYS = (SPACE_KEYS, ("spaces",), ("spaces_from",), ("obs_dim", "act_dim"))
_NOT_OPTIONS = (*SPACE_KEYS, "token", "admin_token", "spaces", "env", "protections")
# Unless they are set, these options are not stored, since their defaults follow from what a later
# start or an agent may bring. Each policy works out its own `queue_steps`.
_FOLLOWING = ("queue_steps", "canary", "auto_promote", "record", "max_record_mb")
# For each protection: its name in messages, how to give it, and the option that waives it.
_PROTECTIONS = {
    "token": ("a token", f"token or {TOKEN_VARIABLE}", "allow_no_token"),
    "admin_token": ("an admin token", f"admin_token or {ADMIN_TOKEN_VARIABLE}", "allow_no_token"),
    "tls_cert": ("TLS", "tls_cert and tls_key", "allow_no_tls"),
}


@dataclass(frozen=True)
class Settings:
    """A server's settings. Keywords override the config file, which overrides the stored run."""

    options: ServeOptions
    policies: dict[str, PolicySpaces]
    task: Task | None  # the environment that the spaces came from, if any
    access: Access
    env: str | None  # the environment's name, which is stored so that `paceline eval` finds it
    folder: RunFolder | None  # the folder of the run to resume, if any; not locked yet
    notices: list[str]  # warnings to show at the start

    @classmethod
    def gather(
        cls, keywords: dict[str, Any], config: PathLike | None, endless: bool = False
    ) -> "Settings":
        """With `endless`, a run for which nothing gives `steps` has no end."""
        values = {k: v for k, v in keywords.items() if v is not None or k not in _NOT_OPTIONS}
        notices: list[str] = []
        if config is not None:
            path = user_path(config)
            if path.suffix.lower() == ".json":
                file, notices = read_relayrl(path)
            else:
                file = read_given_config(path)
            values = _layer(file, values)

        def parse() -> ServeOptions:
            return ServeOptions.parse({k: v for k, v in values.items() if k not in _NOT_OPTIONS})

        out, folder = parse().out, None
        access = Access(parse(), values.get("token"), values.get("admin_token"))
        if out and RunFolder(user_path(out)).config.exists():
            folder = RunFolder.existing(out)
            stored = _read_stored(folder)
            _check_algorithm(stored, values.get("algo"), out)
            notices += _check_protections(stored, access, parse())
            if parse().default_reward is not None:
                stored = _for_decisions(stored, folder)
            if "canary" in values and parse().canary in (0, 1):  # these leave no room for trials
                values = {"auto_promote": False} | values
            values = _layer(stored, values)
            if folder.checkpoints():  # the run has begun, so a new init_from has no effect
                began_with = stored.values.get("init_from", "none")
                if began_with == "none" and parse().init_from is not None:
                    notices.append(f"init_from is ignored: {out} carries on. Name a new folder.")
                values["init_from"] = began_with
        if endless:
            values.setdefault("steps", None)
        options = parse().with_service_defaults()
        options.check_releases()
        if not any(key in values for way in _WAYS for key in way):
            options = options.with_values(spaces_from=values.get("env"))
            if not options.spaces_from and options.init_from is not None:
                values["spaces"] = describe_policies(spaces_of(read_initial(options)[0].specs))
        policies, task = find_policies(options, values)
        if not task and options.eval_every and options.eval_env is None and values.get("env"):
            task = inspect_task(values["env"], options)  # evaluation needs the environment
        env = task.source.text if task else values.get("env")
        return cls(options, policies, task, access, env, folder, notices)

    def resolve(self) -> tuple[ResolvedRun[ServeOptions], list[str]]:
        """The run with all its defaults chosen, and the warnings to show at its start."""
        options, defaults = self.options, ServeOptions()
        fresh = not (self.folder and self.folder.checkpoints())
        if fresh:
            options = with_algo_of_initial(options)
        algorithm = find_algorithm(options.algo)
        local_only = (*LOCAL_ONLY, "max_lag") if algorithm.replays else LOCAL_ONLY
        unused = [name for name in local_only if getattr(options, name) != getattr(defaults, name)]
        options = options.with_values(**{name: getattr(defaults, name) for name in unused})
        earlier = EarlierRun(self.folder, ["init_from"])
        run = resolve(self.policies, algorithm, options, self.task, fresh=fresh, earlier=earlier)
        ignored = [f"A server has no use for {', '.join(unused)}."] if unused else []
        return run, self.notices + ignored

    def config_file(self, run: ResolvedRun[ServeOptions]) -> ConfigFile:
        """The run's config.toml, with all that a restart needs except addresses and secrets."""
        resolved = run.options
        file = ConfigFile.of(self.env, resolved)
        left_out = {*LISTENING, *SPACE_SOURCES, *LOCAL_ONLY}
        left_out |= {*_FOLLOWING} - resolved.model_fields_set
        values = {name: value for name, value in file.values.items() if name not in left_out}
        if resolved.steps == ENDLESS:
            values["steps"] = "none"
        if self.access.protections:
            values["protections"] = self.access.protections
        # Python objects cannot be stored. A restart needs only these to be passed again.
        needed = [name for name in file.unsaved if name in ("algo", "model", "eval_env")]
        return ConfigFile(
            values | {"spaces": describe_policies(spaces_of(run.specs))}, needed, file.labels
        )


def _check_algorithm(stored: ConfigFile, algo: object, out: Path) -> None:
    if algo is not None and not is_same_algorithm(stored, algo):
        raise OptionError(
            f"{out} was trained with {stored.name_of('algo') or 'your own algorithm'}, so cannot "
            f"go on with {algo}. Choose another folder with `out`."
        )


def _check_protections(stored: ConfigFile, access: Access, options: ServeOptions) -> list[str]:
    """Raise if the run last had a token or TLS and now lacks it, unless an option allows that.
    Returns a warning for each protection that is given up."""
    notices, had = [], stored.values.get("protections", [])
    if not isinstance(had, list):
        raise FileError(f"protections, in the config.toml of {options.out}, must be a list.")
    for name, (noun, how, waiver) in _PROTECTIONS.items():
        if name in had and name not in access.protections:
            news = f"{options.out} was served with {noun}"
            if not getattr(options, waiver):
                raise OptionError(
                    f"{news}, which is never stored. Give it again, as {how}. To go on without "
                    f"it, set {waiver}."
                )
            notices.append(f"{news}, and now goes without, as {waiver} is set.")
    return notices


def _for_decisions(stored: ConfigFile, folder: RunFolder) -> ConfigFile:
    """When a run first takes decisions by id, the defaults that it has stored give way to theirs.
    An existing recording keeps its own options, since a cap would delete some of it."""
    if stored.values.get("default_reward", "none") != "none":
        return stored
    usual: dict[str, object] = {"steps": ServeOptions().steps}
    if not folder.has_recordings():
        usual |= {"record": False, "max_record_mb": "none"}
    kept = {name: value for name, value in stored.values.items() if usual.get(name) != value}
    return replace(stored, values=kept)


def _layer(under: ConfigFile, over: dict[str, Any]) -> dict[str, Any]:
    """The values of the file `under`, overridden by `over`."""
    values = under.overridden_by(over)
    if ways := [way for way in _WAYS if over.keys() & set(way)]:
        replaced = {key for way in _WAYS if way not in ways for key in way}
        values = {key: value for key, value in values.items() if key not in replaced}
    return values


def _read_stored(folder: RunFolder) -> ConfigFile:
    stored = folder.read_config()
    if "spaces" not in stored.values:
        raise FileError(
            f"{folder.path} holds a run of `paceline train`, not of a server. Carry it on with "
            "`paceline resume`, or choose another folder with `out`."
        )
    values = {name: value for name, value in stored.values.items() if name not in LISTENING}
    return replace(stored, values=values)
