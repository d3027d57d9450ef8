"""PyTorch's global state belongs to the user's program, and so do the values in their code."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from toys import Recall, Toy, saved_arrays, train

import paceline
from paceline.algorithms.ppo_loss import PpoLoss
from paceline.algorithms.ppo_options import PpoOptions


def test_a_run_needs_no_gradient_mode_and_leaves_the_generator_alone():
    state = torch.get_rng_state()
    with torch.no_grad():
        without = train(Toy, engine="torch")
    assert saved_arrays(without) == saved_arrays(train(Toy, engine="torch"))
    assert torch.equal(state, torch.get_rng_state())


def test_a_run_keeps_to_single_precision_whatever_the_default():
    torch.set_default_dtype(torch.float64)
    try:
        assert train(Recall, model="lstm").history
    finally:
        torch.set_default_dtype(torch.float32)


def test_models_built_in_threads_start_as_they_would_alone():
    class Slow(torch.nn.Module):
        def __init__(self, shape):
            super().__init__()
            self.actor = torch.nn.Linear(shape.features, shape.outputs)
            time.sleep(0.05)
            self.critic = torch.nn.Linear(shape.features, 1)

    def trial(seed):
        return saved_arrays(train(Toy, model=Slow, seed=seed, steps=1))

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(trial, [1, 2])) == [trial(1), trial(2)]


def test_overlapping_runs_give_back_the_programs_threads():
    first_began, second_began, first_ended = (threading.Event() for _ in range(3))

    def first():
        train(Toy, engine="torch", callback=lambda _: (first_began.set(), second_began.wait(60)))
        first_ended.set()

    def second():
        first_began.wait(60)
        train(Toy, engine="torch", callback=lambda _: (second_began.set(), first_ended.wait(60)))

    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda function: function(), [first, second]))
        with ThreadPoolExecutor(1) as pool:  # a new thread takes the number that was set last
            assert pool.submit(torch.get_num_threads).result() == 2
    finally:
        torch.set_num_threads(before)


class Switched(paceline.Algorithm):
    """Its loss is PPO's for three updates, and then 0."""

    weight = 1.0

    def policy_loss(self, batch, options):
        return self.weight * super().policy_loss(batch, options)

    def after_update(self, row):
        self.weight = float(row["Epoch"] < 3)


def test_only_a_loss_whose_python_values_are_known_may_be_replayed():
    def constants(algorithm, **options):
        return PpoLoss(algorithm, PpoOptions(**options), (), ()).constants()

    assert constants(Switched()) is None
    changes = [{}, {"clip": 0.1}, {"ent_coef": 0.5}, {"vf_coef": 2.0}]
    assert len({constants(paceline.Algorithm(), **change) for change in changes} - {None}) == 4


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
def test_on_cuda_a_users_loss_reads_its_python_values_anew():
    norms = [row["GradNorm"] for row in train(Toy, algo=Switched, device="cuda").history]
    assert norms[2] > 0 == norms[3]
