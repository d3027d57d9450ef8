import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from hypothesis import given
from hypothesis import strategies as st

from paceline.data.model_spec import ModelSpec
from paceline.data.replay_buffer import ReplayBuffer
from paceline.data.sample_batch import HEAD, Ending, SampleBatch
from paceline.data.sources import Source
from paceline.data.spaces import ActionLayout, ObservationLayout

LINE = Box(-np.inf, np.inf, (1,))


def spec_of(observations=LINE, actions=None, keep_images=False):
    layout = ObservationLayout(observations, keep_images=keep_images)
    return ModelSpec(("agent",), layout, ActionLayout(actions or Discrete(2)))


def trajectory(spec, first, length, ending):
    """Step n shows n, and pays n."""
    records = np.zeros(length + 1, spec.step_type)
    records["features"][:] = np.arange(first, first + length + 1)[:, None]
    records["rewards"], records["masks"] = np.arange(first, first + length + 1), True
    return SampleBatch(records[:-1], np.array([(length, ending, 0, 0, 0.0)], HEAD), records[-1:])


def targets(buffer, n_step, gamma=0.5):
    """For each observation that is drawn: its return, its discount, and what it bootstraps from."""
    draws = buffer.draw(2000, n_step, gamma, np.random.default_rng(0))
    seen, following = (buffer.inputs(own).features[:, 0] for own in draws[:2])
    rows = zip(seen, draws.returns, draws.discounts, following, strict=True)
    return {
        int(at): (own, discount, int(then) if discount else None)
        for at, own, discount, then in rows
    }


def test_returns_bootstrap_through_a_truncation_and_a_cut_but_not_a_termination():
    spec = spec_of()
    buffer = ReplayBuffer(spec, 100)
    endings = {10: Ending.TERMINATED, 20: Ending.TRUNCATED, 30: Ending.OPEN}
    buffer.add(SampleBatch.join([trajectory(spec, n, 3, own) for n, own in endings.items()]))
    assert targets(buffer, n_step=2) == {
        10: (15.5, 0.25, 12), 11: (17, 0, None), 12: (12, 0, None),
        20: (30.5, 0.25, 22), 21: (32, 0.25, 23), 22: (22, 0.5, 23),
        30: (45.5, 0.25, 32), 31: (47, 0.25, 33), 32: (32, 0.5, 33),
    }  # fmt: skip


def test_no_longer_return_begins_at_a_rules_step_or_runs_through_one():
    spec = spec_of()
    buffer, batch = ReplayBuffer(spec, 100), trajectory(spec, 0, 6, Ending.TRUNCATED)
    batch.steps["sources"][2:4] = Source.RECORDED
    buffer.add(batch)
    following = {at: then for at, (_, _, then) in targets(buffer, n_step=3).items()}
    assert following == {0: 2, 1: 2, 2: 3, 3: 4, 4: 6, 5: 6}


@given(
    st.integers(2, 30),
    st.lists(st.tuples(st.integers(1, 12), st.sampled_from(Ending)), min_size=1, max_size=8),
    st.integers(1, 5),
)
def test_a_ring_that_wraps_round_never_joins_two_trajectories(capacity, shapes, n_step):
    spec, expected = spec_of(), {}
    buffer = ReplayBuffer(spec, capacity)
    for number, (length, ending) in enumerate(shapes):
        buffer.add(trajectory(spec, first := 100 * number, length, ending))
        for at in range(first, first + length):
            stop = min(at + n_step, first + length)
            over = stop == first + length and ending is Ending.TERMINATED
            expected[at] = (sum(range(at, stop)), 0 if over else 1, None if over else stop)
    found = targets(buffer, n_step, gamma=1)
    assert found.items() <= expected.items()
    assert max(found) == max(expected)


def test_it_holds_the_action_that_was_executed():
    spec = spec_of(actions=Dict(push=Box(-2, 2, (1,)), count=Box(0, 4, (1,), np.int64)))
    buffer, batch = ReplayBuffer(spec, 10), trajectory(spec, 0, 2, Ending.TERMINATED)
    batch.steps["actions"] = [[0.3, 1.7], [-3, -0.25]]
    buffer.add(batch)
    held = buffer.records["actions"][:2]
    assert np.abs(held).max() <= 1
    executed = spec.actions.decode_each(batch.steps["actions"])
    assert held.tolist() == [spec.actions.encode(action).tolist() for action in executed]


@pytest.mark.parametrize("keep_images", [False, True])
def test_an_image_takes_a_byte_a_value_whichever_model_reads_it(keep_images):
    buffer = ReplayBuffer(spec_of(Box(0, 255, (20, 20, 3), np.uint8), None, keep_images), 10)
    assert 1200 < buffer.bytes.shape[1] < 1220
