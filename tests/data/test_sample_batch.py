import numpy as np
from hypothesis import given
from strategies import any_batch

from paceline.data.sample_batch import SampleBatch, stored_step_type
from paceline.data.sources import Source


@given(any_batch())
def test_a_stored_batch_has_codes_for_its_sources_and_comes_back_whole(batch):
    batch.steps["sources"] = np.resize(list(Source), len(batch))
    stored = batch.to_stored()
    codes = stored["steps"].view(stored_step_type(batch.steps.dtype))["versions"]
    assert codes.tolist() == [
        [version, -1, -2, -3][step % 4] for step, version in enumerate(batch.steps["versions"])
    ]
    loaded = SampleBatch.from_stored(batch.steps.dtype, **stored)
    for name in set(batch.steps.dtype.names) - {"versions"}:
        np.testing.assert_array_equal(loaded.steps[name], batch.steps[name])
        np.testing.assert_array_equal(loaded.finals[name], batch.finals[name])
    assert loaded.heads.tolist() == batch.heads.tolist()
    sampled = batch.sampled
    assert (loaded.steps["versions"][sampled] == batch.steps["versions"][sampled]).all()
