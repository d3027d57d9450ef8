"""Making a Log from a table, given the role of each column."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.data.model_spec import ModelSpec
from paceline.data.sample_batch import HEAD, Ending, SampleBatch, take
from paceline.data.sources import Source
from paceline.data.spaces import ActionLayout, observations
from paceline.data.spaces.tree import Space
from paceline.data.steps import Flags, Records
from paceline.errors import FileError, OptionError
from paceline.logs import table_spaces
from paceline.logs.log import Log, log_spec
from paceline.logs.memory import check_room
from paceline.logs.table import Column, Field, Table
from paceline.logs.table_files import database

Names = tuple[str, ...]


@dataclass(frozen=True)
class Roles:
    """The names that the user gave for each role. Most roles take a single name."""

    observation: Names = ()
    action: Names = ()
    reward: Names = ()
    episode: Names = ()
    terminated: Names = ()
    probability: Names = ()
    mask: Names = ()
    categories: Names = ()


# The columns of `Evaluation.steps`, which need not be named.
_KEPT_STEPS = Roles(
    ("obs",), ("action",), ("reward",), ("episode", "agent"), ("terminated",), mask=("mask",)
)


def from_table(
    source: Any,
    name: str,
    roles: Roles,
    observation_space: Space | None,
    action_space: Space | None,
) -> Log:
    """Read a file, a DataFrame or a dict of columns."""
    with database(name) as connection:
        asked = roles if roles.observation or roles.action else _KEPT_STEPS
        table = Table(connection, source, name, list(chain(*vars(asked).values())))
        reader = _Reader(table, _completed(roles, table))
        return reader.read(observation_space, action_space)


def _completed(roles: Roles, table: Table) -> Roles:
    """Fill in the roles whose columns have their usual names."""
    if not roles.observation and all(map(table.has, ("obs", "action", "episode", "step"))):
        usual = {r: tuple(filter(table.has, names)) for r, names in vars(_KEPT_STEPS).items()}
        roles = Roles(**{role: names or usual[role] for role, names in vars(roles).items()})
    if not (roles.observation and roles.action):
        raise OptionError(
            f"Say which columns of {table.name} hold what, as in read_log(table, observation="
            f'["a", "b"], action="c", reward="d"). {table.describe_columns()}'
        )
    if not roles.reward and table.has("reward", exactly=True):
        return replace(roles, reward=("reward",))
    return roles


class _Reader:
    """Turns a table's columns into a Log: first its spaces, then its steps and episodes."""

    def __init__(self, table: Table, roles: Roles) -> None:
        self._table = table
        self._fields: dict[str, list[Field]] = {
            role: [field for name in names for field in table.find(name)]
            for role, names in vars(roles).items()
        }
        self._check_roles()

    def read(self, observation_space: Space | None, action_space: Space | None) -> Log:
        table, fields = self._table, self._fields
        seen, done = self._columns("observation"), self._columns("action")
        named = {column.sql for column in self._columns("categories")}
        chosen = [column for column in seen + done if column.sql in named]
        texts = self._text_columns("observation", observation_space, action_space)
        texts += self._text_columns("action", action_space, action_space)
        others = self._columns("reward", "terminated", "probability", "mask")
        numbers = [column for column in seen + done if column not in texts] + others
        categories = [*texts, *chosen]
        # A probability's text tells one that is unknown from one that is no number.
        count = table.load(numbers, categories + self._columns("episode", "probability"))

        if observation_space is None:
            observation_space = table_spaces.infer_space(
                table, fields["observation"], categories, chosen
            )
        if action_space is None:
            action_space = table_spaces.infer_action_space(
                table, fields["action"], categories, chosen
            )
        spec = log_spec(
            table_spaces.named(observation_space, fields["observation"]),
            table_spaces.named(action_space, fields["action"]),
        )
        check_room(table.name, count, spec.step_type.itemsize + HEAD.itemsize)
        steps, probabilities = self._steps(spec, count), self._probabilities(spec)
        order, heads = self._episodes(count)
        if order is not None:
            steps = take(steps, order)
            probabilities = None if probabilities is None else probabilities[order]
        batch = SampleBatch(steps, heads, np.zeros(len(heads), spec.step_type))
        return Log(spec, batch, probabilities, table.name, bool(fields["reward"]))

    def _columns(self, *roles: str) -> list[Column]:
        return [c for role in roles for field in self._fields[role] for c in field.columns]

    def _check_roles(self) -> None:
        for role in ("reward", "terminated", "probability"):
            if len(columns := self._columns(role)) > 1:
                raise OptionError(f"`{role}` is one column, not {[c.name for c in columns]}.")
        roles: dict[str, str] = {}
        for role in ("observation", "action", "reward"):
            for column in self._columns(role):
                if column.sql in roles:
                    raise OptionError(
                        f"The column {column.name!r} is named in `{roles[column.sql]}`, and again "
                        f"in `{role}`. An observation holds only what was known before the action."
                    )
                roles[column.sql] = role
        names = [field.name for field in self._fields["observation"]]
        if len(set(names)) < len(names):
            raise OptionError(f"Some of the observation's columns have the same name: {names}.")

    def _text_columns(self, role: str, space: Space | None, actions: Space | None) -> list[Column]:
        """The columns of the observation or the action that are read as text."""
        fields = self._fields[role]
        if space is None:
            single = [field.columns[0] for field in fields if not field.is_list]
            return self._table.text_columns(single)
        leaves = table_spaces.leaves_of(space, actions)
        groups = table_spaces.assign(fields, space, leaves, role)
        pairs = zip(leaves, groups, strict=True)
        return [columns[0] for leaf, columns in pairs if table_spaces.is_labelled(leaf)]

    def _steps(self, spec: ModelSpec, count: int) -> Records:
        table, steps = self._table, np.zeros(count, spec.step_type)
        steps["sources"] = Source.RECORDED
        self._write_masks(spec.actions, steps["masks"])
        for role, layout in (("observation", spec.observations), ("action", spec.actions)):
            leaves = table_spaces.leaves_of(layout.space, spec.actions.space)
            groups = table_spaces.assign(self._fields[role], layout.space, leaves, role)
            columns_at = {leaf.path: group for leaf, group in zip(leaves, groups, strict=True)}
            for part in layout.parts:
                columns = columns_at[part.leaf.path]
                if isinstance(part, observations.Part):
                    needed = partial(_needed, spec, part, steps["masks"])
                    target = steps[part.field][:, part.columns]
                    table_spaces.write_observations(table, part, columns, target, needed)
                else:
                    target = steps["actions"][:, part.columns]
                    table_spaces.write_actions(table, part, columns, target)
        if self._fields["mask"]:
            legal = spec.actions.legal(steps["actions"], steps["masks"])
            table.check(legal, self._columns("action")[0], "is forbidden by the row's mask")
        for column in self._columns("reward"):
            steps["rewards"] = table.numbers(column)
        return steps

    def _write_masks(self, layout: ActionLayout, masks: Flags) -> None:
        masks[:], columns = True, self._columns("mask")
        if columns and len(columns) != layout.logits:
            raise OptionError(
                f"`mask` names {len(columns)} columns, and {layout.space} has {layout.logits} "
                "choices. Name one column for each, in order."
            )
        for choice, column in enumerate(columns):
            masks[:, choice] = self._flags(column)

    def _flags(self, column: Column) -> Flags:
        values = self._table.numbers(column)
        self._table.check(np.isin(values, (0, 1)), column, "should be 0, 1, true or false")
        return np.asarray(values == 1)

    def _probabilities(self, spec: ModelSpec) -> NDArray[np.float64] | None:
        for column in self._columns("probability"):
            values = self._table.numbers(column, self._table.is_given(column))
            most = np.inf if spec.actions.gaussians else 1 + 1e-6  # a density may be above 1
            problem = "is not the probability of an action that was taken: above 0, and at most 1"
            self._table.check(~((values <= 0) | (values > most)), column, problem)
            return values
        return None

    def _episodes(self, count: int) -> tuple[NDArray[np.intp] | None, Records]:
        """The order that brings each episode's rows together, if any, and the episodes' heads."""
        has_episodes = bool(self._fields["episode"])
        # Without either column, each row is a decision of its own, and so ends in itself.
        terminated = np.full(count, not has_episodes)
        for column in self._columns("terminated"):
            terminated = self._flags(column)
        order, ends = None, terminated.copy()
        if has_episodes:
            firsts = self._table.first_rows(self._columns("episode"))
            order = np.argsort(firsts, kind="stable")
            terminated = terminated[order]
            goes_on = np.diff(firsts[order], append=-1) == 0
            ends = terminated | ~goes_on
            self._check_terminations(terminated, goes_on, order)
        ends[-1] = True
        lasts = np.flatnonzero(ends)
        if len(lasts) == count and not terminated.all():
            raise FileError(
                f"Every episode of {self._table.name} has only one row. Name the column that is "
                "the same throughout an episode, or leave `episode` out for single decisions."
            )
        heads = np.zeros(len(lasts), HEAD)
        heads["lengths"], heads["returns"] = np.diff(lasts, prepend=-1), np.nan
        heads["endings"] = np.where(terminated[lasts], Ending.TERMINATED, Ending.OPEN)
        return order, heads

    def _check_terminations(
        self, terminated: Flags, goes_on: Flags, order: NDArray[np.intp]
    ) -> None:
        """Refuse two mistakes that would cut episodes up unnoticed. The flags are in `order`, and
        `goes_on` tells whether the next row has the same `episode`."""
        early = terminated & goes_on
        only_first_rows_end = not (terminated & np.roll(goes_on, 1)).any()
        faults = {
            "as does the next row. Mark only an episode's last row": early
            & np.roll(terminated, -1),
            "but is its first row. Sort the rows by time, oldest first": early
            & only_first_rows_end,
        }
        for column in self._columns("terminated"):
            for problem, faulty in faults.items():
                good = np.empty_like(faulty)
                good[order] = ~faulty
                self._table.check(good, column, f"ends its episode, {problem}")


def _needed(spec: ModelSpec, part: observations.Part, masks: Flags, element: int) -> Any:
    """The rows that need a value for this element: all, but for a candidate that is not legal."""
    if spec.scores_rows and part is spec.observations.parts[-1]:
        return masks[:, element // spec.candidate_rows.width]
    return True
