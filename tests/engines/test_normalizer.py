import numpy as np
import pytest

from paceline.engines.normalizer import RunningMoments


def test_running_moments_match_those_of_all_the_data():
    data = np.random.default_rng(0).normal(1000, [0.5, 50, 3], (300, 3)).astype(np.float32)
    moments = RunningMoments(np.array([True, True, False]))
    for batch in np.split(data, [1, 120]):
        moments.merge(moments.measure(batch))
    shift, scale, limit = moments.scaling()
    assert shift == pytest.approx([*data.mean(0, dtype=float)[:2], 0])
    assert scale == pytest.approx([*1 / data.std(0, dtype=float)[:2], 1])
    assert list(limit) == [10, 10, np.inf]


def test_anchored_moments_keep_their_first_centre_and_measure_around_it():
    moments = RunningMoments(np.array([True]))
    moments.anchored = True
    for batch in ([99, 101], [103, 107]):
        moments.merge(moments.measure(np.array(batch, np.float32)[:, None]))
    shift, scale, _ = moments.scaling()
    assert (shift[0], scale[0]) == pytest.approx((100, ((1 + 1 + 9 + 49) / 4) ** -0.5))


def test_the_moments_of_release_0_1_keep_their_scaling_and_then_leave_outliers_out():
    old = {"count": 100, "mean": np.array([0.0, 5.0]), "variance": np.array([0.0, 4.0])}
    moments, again = RunningMoments(np.ones(2, bool)), RunningMoments(np.ones(2, bool))
    moments.restore(old)
    assert moments.scaling().scale == pytest.approx([1e4, 0.5])
    again.restore(moments.state())  # which must not convert it a second time
    assert list(again.variance) == list(moments.variance)

    rows = np.tile(np.float32([[0, 3], [0, 7]]), (50, 1))
    rows[0, 1] = 1e9
    moments.merge(moments.measure(rows))
    assert moments.scaling().scale[1] == pytest.approx(0.5, rel=0.01)
