"""Finding small grids and boards among an observation's features."""

import math
from typing import NamedTuple

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from paceline.data.spaces.observations import ObservationLayout, Part, has_image_shape
from paceline.data.spaces.tree import Space

# Convolutions that keep every cell get too slow beyond this. A board of Go has 361.
MOST_CELLS = 400
_SHORTEST_SIDE = 3
# An array that is this many times longer than it is wide is more likely a table than a grid.
_MOST_OBLONG = 3


class Grid(NamedTuple):
    """Features that are stored as [plane, height, width, depth], from the column `first` on.

    Planes and depth are both channels: those that come before the cells, and those that come after.
    """

    first: int
    planes: int
    height: int
    width: int
    depth: int

    @property
    def columns(self) -> slice:
        return slice(self.first, self.first + math.prod(self[1:]))


def find_grids(layout: ObservationLayout) -> list[Grid]:
    """The parts of an observation that convolutions can read, in the order of their columns."""
    return [grid for part in layout.parts if (grid := _as_grid(part))]


def suits_convolutions(layout: ObservationLayout) -> bool:
    """Whether an observation is better read as grids: it has one for sure, and no large image."""
    found = False
    for part in layout.parts:
        space, grid = part.leaf.space, _as_grid(part)
        if not grid and has_image_shape(space) and space.dtype == np.uint8:
            return False
        found = found or (grid is not None and not _may_be_table(space, grid))
    return found


def _as_grid(part: Part) -> Grid | None:
    space, codes = part.leaf.space, 1
    if isinstance(space, spaces.MultiDiscrete):  # each element is one-hot, which adds to the depth
        codes = int(space.nvec.max())
        if (space.nvec != codes).any():
            return None
    shape = space.shape
    if not 2 <= len(shape) <= 4:
        return None
    *planes, height, width, depth = shape if _has_channels_last(shape) else (*shape, 1)
    if min(height, width) < _SHORTEST_SIDE or height * width > MOST_CELLS or 0 in shape:
        return None
    return Grid(part.columns.start, math.prod(planes), height, width, depth * codes)


def _has_channels_last(shape: tuple[int, ...]) -> bool:
    """Two equal axes side by side are the cells, as in chess's (8, 8, 111). Otherwise the channels
    are the shorter of the axes -1 and -3."""
    if len(shape) == 2:
        return False
    before, middle, last = shape[-3:]
    if min(before, last) >= _SHORTEST_SIDE and middle in (before, last):
        return middle == before
    return last <= before


def _may_be_table(space: Space, grid: Grid) -> bool:
    """A table's columns mean different things, so a filter that slides along them is no use."""
    if max(grid.height, grid.width) > _MOST_OBLONG * min(grid.height, grid.width):
        return True
    if not isinstance(space, spaces.Box) or len(space.shape) > 2:
        return False
    alike = (space.low == space.low.flat[0]).all() and (space.high == space.high.flat[0]).all()
    return not (alike and space.is_bounded())


def cells_of_choices(layout: ObservationLayout, choices: int) -> NDArray[np.bool_] | None:
    """Guess which cells each of an action's choices is about, as [choice, cell].

    That needs an observation that is one grid and nothing else, and as many choices as it has
    columns, rows or cells. With cells, one more choice may follow, such as a pass.
    """
    if len(layout.parts) != 1 or not (grid := _as_grid(layout.parts[0])):
        return None
    rows, columns = np.indices((grid.height, grid.width)).reshape(2, -1)
    cells = np.arange(len(rows))
    kinds = {len(cells): cells, len(cells) + 1: cells, grid.height: rows, grid.width: columns}
    return np.equal.outer(np.arange(choices), kinds[choices]) if choices in kinds else None
