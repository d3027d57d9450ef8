"""Whatever an environment puts in `info`, the run goes on."""

import itertools
import os

from toys import Toy, train

import paceline


def telling(info):
    class Telling(Toy):
        def info(self):
            return info

    return Telling


def test_a_key_that_is_not_utf8_keeps_its_column():
    key = os.fsdecode(b"caf\xe9.csv")
    env = telling({key: 2})
    run = paceline.resume(train(env, steps=64).path, env=env, steps=128)
    assert [row[f"Info/{key}"] for row in run.history] == [2, 2]


def test_an_info_may_hold_dicts_that_refer_to_each_other():
    nodes = [{} for _ in range(30)]
    for node in nodes:
        node.update(enumerate(nodes))
    run = train(telling({"cost": 3, "graph": nodes[0]}), steps=1, num_envs=2, rollout_len=5)
    assert run.history[0]["Info/cost"] == 3


def test_a_replay_that_fails_leaves_nothing_in_the_sums():
    class Unrepeatable(telling({"steps": 1})):
        clock = itertools.count()

        def observe(self):
            return super().observe() + next(self.clock)

    run = train(Unrepeatable, info_sums=["steps"], steps=128)
    history = paceline.resume(run.path, env=Unrepeatable, steps=256).history
    assert "could not be replayed" in (run.path / "run.log").read_text()
    assert {row["Sum/steps"] for row in history} == {5}
