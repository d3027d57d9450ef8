import os
import threading

import pytest
from hypothesis import settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Test files run side by side, and PyTorch's threads spin while they wait for a busy core.
os.environ["OMP_NUM_THREADS"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _work_in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _overlook_threads_of_earlier_tests(monkeypatch):
    """Libraries leave threads behind, and beside a busy thread a run does not seed the global
    generators. Without this, a test's result would depend on which tests ran before it."""
    from paceline.runtime import other_threads

    earlier = set(threading.enumerate()) - {threading.current_thread()}
    keeps_house = other_threads._keeps_house
    monkeypatch.setattr(other_threads, "_keeps_house", lambda t: t in earlier or keeps_house(t))
