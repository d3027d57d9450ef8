"""A run leaves alone what belongs to the rest of the program."""

import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
import torch
from toys import Toy, saved_arrays, train

import paceline
from paceline import Trainer

SMALL = {"steps": 128, "num_envs": 2, "rollout_len": 16, "actors": 0, "quiet": True}


def draw():
    return random.random(), np.random.random(), torch.rand(1).item()


def seed():
    random.seed(1), np.random.seed(1), torch.manual_seed(1)


@contextmanager
def drawing_thread():
    """A function that has another thread draw at once, and the list of all that it drew."""
    asked, answered, drawn = threading.Semaphore(0), threading.Semaphore(0), []
    done = threading.Event()

    def serve():
        while asked.acquire(timeout=60) and not done.is_set():
            drawn.append(draw())
            answered.release()

    thread = threading.Thread(target=serve)
    thread.start()
    try:
        yield lambda: (asked.release(), answered.acquire()), drawn
    finally:
        done.set(), asked.release()
        thread.join()


def test_another_thread_draws_the_numbers_that_it_would_without_a_run():
    class Quiet(Toy):
        def observe(self):
            ask()
            return super().observe()

    class Model(torch.nn.Module):
        def __init__(self, shape):
            super().__init__()
            self.actor = torch.nn.Linear(shape.features, shape.outputs)
            ask()
            self.critic = torch.nn.Linear(shape.features, 1)

    seed()
    with drawing_thread() as (ask, drawn):
        run = train(Quiet, model=Model, eval_every=64, eval_episodes=1, **SMALL)
        paceline.evaluate(run.policy, Quiet, 2)
    seed()
    assert drawn == [draw() for _ in drawn]


class Noisy(Toy):
    def observe(self):
        return np.float32([random.random() + np.random.random()])


def test_a_thread_gets_no_number_twice_from_a_generator_that_the_environment_uses():
    class Both(Noisy):
        def observe(self):
            ask()
            return super().observe()

    with drawing_thread() as (ask, drawn):
        for _ in range(2):
            paceline.evaluate("random", Both, 2)
    assert len({numbers[0] for numbers in drawn}) == len(drawn)


def test_an_environment_follows_the_seed_beside_threads_that_only_wait():
    alone = saved_arrays(train(Noisy))
    with ThreadPoolExecutor(1) as pool:
        assert saved_arrays(pool.submit(train, Noisy).result()) == alone
        assert saved_arrays(train(Noisy)) == alone


def test_an_environment_follows_the_seed_though_its_thread_is_joined_late():
    alone, runs, began = saved_arrays(train(Noisy)), [], threading.Event()

    def work():
        began.set()
        runs.append(train(Noisy))

    thread = threading.Thread(target=work)
    thread.start()
    began.wait()
    time.sleep(0.02)  # as when a busy machine holds this thread up
    thread.join()
    assert saved_arrays(runs[0]) == alone


@pytest.fixture
def own_handler():
    def handler(number, frame):
        pass

    earlier = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    yield handler
    signal.signal(signal.SIGTERM, earlier)


def test_a_handler_that_the_program_sets_during_a_run_stays(own_handler):
    train(Toy, callback=lambda row: signal.signal(signal.SIGTERM, own_handler))
    assert signal.getsignal(signal.SIGTERM) is own_handler


def test_runs_that_overlap_leave_no_handler_behind(own_handler):
    signal.signal(signal.SIGTERM, own_handler)
    with ExitStack() as stack:
        first, _ = (stack.enter_context(Trainer(Toy, **SMALL)) for _ in range(2))
        first.close()
    assert signal.getsignal(signal.SIGTERM) is own_handler
