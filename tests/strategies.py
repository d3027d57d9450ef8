"""Random spaces, for property tests."""

import numpy as np
from gymnasium import spaces
from hypothesis import strategies as st

_shapes = st.sampled_from([(), (1,), (3,), (2, 2)])
_counts = st.lists(st.integers(1, 5), min_size=1, max_size=3)
_bounds = st.sampled_from([(-1, 1), (3, 100), (-np.inf, np.inf), (2, np.inf), (-np.inf, -5)])


def _box(bounds, shape, dtype):
    if np.dtype(dtype).kind in "ub":
        bounds = (0, 1 if dtype is np.bool_ else 200)
    return spaces.Box(*bounds, shape, dtype)


_dtypes = st.sampled_from([np.float16, np.float32, np.float64, np.int32, np.uint8, np.bool_])
_leaves = st.one_of(
    st.builds(spaces.Discrete, st.integers(1, 7), start=st.integers(-3, 3)),
    _counts.map(lambda counts: spaces.MultiDiscrete(counts, start=[-1] * len(counts))),
    st.sampled_from([1, 3, (2, 2)]).map(spaces.MultiBinary),
    st.builds(_box, _bounds, _shapes, _dtypes),
)
any_space = st.recursive(
    _leaves,
    lambda parts: st.one_of(
        st.lists(parts, min_size=1, max_size=3).map(spaces.Tuple),
        st.dictionaries(st.sampled_from("zab"), parts, min_size=1).map(
            lambda items: spaces.Dict(list(items.items()))
        ),
    ),
    max_leaves=4,
)
