"""The replay buffer, which keeps past steps for off-policy learning."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline.data.model_spec import ModelSpec
from paceline.data.sample_batch import SampleBatch
from paceline.data.spaces import ActionLayout, Inputs, ObservationLayout
from paceline.data.spaces.observations import has_image_shape
from paceline.data.steps import Flags, Records

Bytes = NDArray[np.uint8]
Slots = NDArray[np.int64]  # indices into the ring of slots
Rewards = NDArray[np.float32]

# A slot's link says what follows its step:
#   _NO_STEP  the slot holds only a final observation
#   _ENDS     the step terminated its episode
#   _STOPS    a return must be bootstrapped from the next slot's observation
#   _GOES_ON  an n-step return may go on through the next slot's step
_NO_STEP, _ENDS, _STOPS, _GOES_ON = range(4)


class Draws(NamedTuple):
    """Steps drawn from a ReplayBuffer. Each step's TD target is `returns + discounts * value`,
    where `value` is that of the observation stored at `next_slots`."""

    slots: Slots
    next_slots: Slots
    returns: NDArray[np.float32]
    discounts: NDArray[np.float32]


class ReplayBuffer:
    """The latest steps of one policy, in a ring of slots.

    A trajectory takes a slot for each step, and one for its final observation unless it
    terminated. So what followed a step is in the next slot, and no observation is held twice.
    Observations are raw, and actions are those that were executed.
    """

    def __init__(self, spec: ModelSpec, capacity: int) -> None:
        """The operating system commits the memory only as the slots fill."""
        self._spec, self.capacity = spec, capacity
        self.added = 0  # how many slots were ever added; a slot's number is its place in that order
        self._held = 0  # how many of the latest slots are still in the ring
        self._origin = 0  # the place in the ring of slot number 0
        self.rewinds = 0  # counts calls of `rewind`, after which slot numbers are used again
        images = _image_columns(spec.observations)
        # Which features are kept as floats, and which as bytes.
        self.float_columns, self.byte_columns = np.flatnonzero(~images), np.flatnonzero(images)
        record = slot_type(spec.observations, spec.actions)
        self.bytes = np.zeros((capacity, record.itemsize), np.uint8)
        self.records = np.frombuffer(self.bytes, record)

    def __len__(self) -> int:
        return self._held

    def add(self, batch: SampleBatch) -> None:
        """Store a batch. N-step returns are cut before and after each action that the policy did
        not sample, since such an action says nothing about the policy's return."""
        followed, lasts, sampled = batch.bootstrapped, batch.stops - 1, batch.sampled
        links = np.where(sampled & np.roll(sampled, -1), _GOES_ON, _STOPS)
        links[lasts] = np.where(followed, _STOPS, _ENDS)
        earlier_finals = np.repeat(followed.cumsum() - followed, batch.heads["lengths"])
        places = np.arange(len(batch)) + earlier_finals

        table = np.zeros((len(batch) + followed.sum(), self.bytes.shape[1]), np.uint8)
        slots = np.frombuffer(table, self.records.dtype)
        self._write_observations(slots, places, batch.steps)
        self._write_observations(slots, places[lasts[followed]] + 1, batch.finals[followed])
        slots["actions"][places] = self._spec.actions.executed(batch.steps["actions"])
        slots["rewards"][places], slots["links"][places] = batch.steps["rewards"], links
        self.append(table)

    def draw(
        self,
        count: int,
        n_step: int,
        gamma: float,
        random: np.random.Generator,
        *,
        cap: Callable[[Rewards], Rewards] = np.asarray,
        on_policy: Callable[[Slots], Flags] | None = None,
    ) -> Draws:
        """Draw steps uniformly and with replacement, each with a return of up to `n_step` rewards.

        `cap` is applied to each reward. A return stops before a step that `on_policy` rejects.
        """
        links, held = self.records["links"], (self.added - len(self), self.added)
        slots = self._places(random.integers(*held, count))
        missed = np.flatnonzero(links[slots] == _NO_STEP)
        while len(missed):
            slots[missed] = self._places(random.integers(*held, len(missed)))
            missed = missed[links[slots[missed]] == _NO_STEP]

        draws = Draws(slots, slots.copy(), np.zeros(count, np.float32), np.ones(count, np.float32))
        going, at = np.arange(count), slots  # the unfinished draws, and the slot each has reached
        for length in range(1, n_step + 1):
            link = links[at]
            draws.returns[going] += draws.discounts[going] * cap(self.records["rewards"][at])
            draws.discounts[going] *= np.where(link == _ENDS, 0, gamma)
            draws.next_slots[going] = at = (at + (link != _ENDS)) % self.capacity
            if length == n_step or not len(at):
                break
            goes_on = (link == _GOES_ON) & (links[at] != _NO_STEP)
            if on_policy and goes_on.any():
                goes_on[goes_on] = on_policy(at[goes_on])
            going, at = going[goes_on], at[goes_on]
        return draws

    def latest(self, count: int) -> Slots:
        """The latest `count` slots, or all that are held, oldest first."""
        return np.asarray(self._places(np.arange(self.added - min(count, len(self)), self.added)))

    def inputs(self, slots: Slots) -> Inputs:
        inputs, records = self._spec.new_inputs(len(slots)), self.records
        inputs.features[:, self.float_columns] = records["floats"][slots]
        inputs.features[:, self.byte_columns] = records["bytes"][slots]
        return inputs._replace(pixels=records["pixels"][slots], masks=records["masks"][slots])

    def copy_out(self, start: int, stop: int) -> Bytes:
        """Copy the slots numbered from `start` to before `stop`, which must still be held."""
        return np.asarray(self.bytes[self._places(np.arange(start, stop))])

    def append(self, table: Bytes) -> None:
        """Add slots that are given as rows of bytes, as `copy_out` returns them."""
        kept, stop = table[-self.capacity :], self.added + len(table)
        self.bytes[self._places(np.arange(stop - len(kept), stop))] = kept
        self.added, self._held = stop, min(self._held + len(table), self.capacity)

    def break_off(self) -> None:
        """Never draw the latest step, unless it is terminal: its next observation is lost."""
        links, latest = self.records["links"], self._places(self.added - 1)
        if self._held and links[latest] != _ENDS:
            links[latest] = _NO_STEP

    def keep_latest(self, count: int) -> None:
        self._held = min(self._held, count)

    def rewind(self, added: int) -> None:
        """Forget every slot numbered `added` or higher. The next slot gets the number `added`."""
        later = max(self.added - added, 0)
        self.added, self._held = self.added - later, max(self._held - later, 0)
        self.break_off()
        self.renumber(added)
        self.rewinds += 1

    def renumber(self, added: int) -> None:
        """Shift all slot numbers so that the next slot gets the number `added`. No data moves."""
        self._origin, self.added = self._origin + self.added - added, added

    def _places(self, numbers: Any) -> Any:
        return (numbers + self._origin) % self.capacity

    def _write_observations(self, slots: Records, places: NDArray[Any], steps: Records) -> None:
        features = steps["features"]
        slots["floats"][places] = features[:, self.float_columns]
        slots["bytes"][places] = features[:, self.byte_columns].clip(0, 255)
        slots["pixels"][places] = steps["pixels"]
        masks = steps["masks"]
        if not self._spec.scores_rows:  # which would take the padding for candidates
            masks = self._spec.actions.fill_empty_masks(masks)
        slots["masks"][places] = masks


def slot_type(observations: ObservationLayout, actions: ActionLayout) -> np.dtype[Any]:
    """Return a slot's record type. The field `bytes` holds images that an MLP reads as features."""
    images = int(_image_columns(observations).sum())
    fields: list[Any] = [
        ("floats", np.float32, (observations.features - images,)),
        ("actions", np.float32, (actions.width,)),
        ("rewards", np.float32),
        ("links", np.uint8),
        ("masks", np.bool_, (actions.logits,)),
        ("bytes", np.uint8, (images,)),
        ("pixels", np.uint8, (observations.pixels,)),
    ]
    return np.dtype(fields, align=True)


def _image_columns(observations: ObservationLayout) -> Flags:
    columns = np.zeros(observations.features, bool)
    if observations.candidates:  # the kernels read these observations as one run of floats
        return columns
    for part in observations.parts:
        if not part.is_image and has_image_shape(part.leaf.space):
            columns[part.columns] = part.leaf.space.dtype == np.uint8
    return columns
