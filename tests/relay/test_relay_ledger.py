"""The join of rewards to decisions, on a real ledger with a clock that the tests move."""

import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from ledger_kit import SPEC, decision

from paceline.data.decisions import Reward
from paceline.relay.server.intake import ledger as module
from paceline.relay.server.intake.deadlines import Deadlines
from paceline.wire import relay_pb2 as pb

WAIT = 100


class Books:
    """A ledger, and all that it has passed on."""

    def __init__(self, monkeypatch):
        self.now, self.passed, self._key, self._sequence = 1.8e9, [], 0, 0
        monkeypatch.setattr(module, "time", SimpleNamespace(time=lambda: self.now))
        self._open()

    def _open(self):
        terms = pb.Terms(default_reward=-1, reward_wait=WAIT)
        self.ledger = module.Ledger(Path("ledger/agent/file"), "agent", SPEC, terms, None)

    def send(self, client, decisions=(), rewards=(), *, age=0, unsent=None):
        self._sequence += 1
        self.ledger.add(
            [decision(id_, self.now - age) for id_ in decisions],
            [Reward(id_, 1.0, {}, self.now - age) for id_ in rewards],
            pb.Caller(client=client, sequence=self._sequence),
        )
        self.ledger.hear(client, unsent, self.now)

    def run(self, seconds=0, each_second=lambda: None):
        for step in (0, *[1] * seconds):
            self.now += step
            each_second()
            while self.ledger.settle():
                pass
            while settled := self.ledger.read_settled(self._key):
                self.passed += zip(settled.ids, settled.steps["rewards"].tolist(), strict=True)
                self._key = int(settled.keys[-1])
            self.ledger.tidy(self._key, self._key)
        return self.passed

    def restart(self, seconds):
        self.ledger.file.close()
        self.now += seconds
        self._open()

    def counts(self):
        return {field.name: count for field, count in self.ledger.counts().ListFields()}


@pytest.fixture
def books(monkeypatch):
    books = Books(monkeypatch)
    yield books
    books.ledger.file.close()


def test_rewards_join_in_either_order_and_wait_for_earlier_decisions(books):
    books.send("other", rewards="c")
    books.send("web", decisions="abcd", rewards="a")
    assert books.run(WAIT) == [("a", 1)]
    assert books.ledger.find("c").state == "rewarded"
    assert books.counts() == {"made": 4, "waiting": 3, "rewarded": 1}
    assert books.run(1) == [("a", 1), ("b", -1), ("c", 1), ("d", -1)]


def test_the_first_reward_counts_and_the_others_are_counted(books):
    books.send("web", decisions="ab", rewards="az")
    books.ledger.add([], [Reward("a", 5.0, {}, books.now), Reward("z", 5.0, {}, books.now)])
    books.run(WAIT + 1)
    books.send("web", rewards="b")
    assert books.run() == [("a", 1), ("b", -1)]
    faults = {"repeated_rewards": 2, "late_rewards": 1, "unmatched_rewards": 1}
    assert books.counts() == {"made": 2, "rewarded": 1, "defaulted": 1, **faults}


def test_an_id_counts_once_and_is_free_again_after_the_wait(books):
    books.send("web", decisions="aabc", rewards="abc")
    books.ledger.add([decision("b", books.now, action=2), decision("b", books.now, feature=7)], [])
    assert books.run() == [("a", 1), ("c", 1)]
    assert books.ledger.find("b").state == "conflicting"
    assert books.counts() == {"made": 5, "rewarded": 2, "repeated": 1, "conflicting": 3}
    assert books.ledger.earlier("a").step == decision("a").step
    books.run(WAIT + 1)
    assert books.ledger.earlier("a") is None
    books.send("web", decisions="a", rewards="a")
    assert books.run() == [("a", 1), ("c", 1), ("a", 1)]


def test_a_request_that_is_sent_again_counts_once_even_after_a_restart(books):
    request = ([decision("a", books.now)], [], pb.Caller(client="web", sequence=2**64 - 1))
    books.ledger.add(*request)
    books.restart(3 * WAIT)
    books.ledger.add(*request)
    assert books.counts() == {"made": 1, "waiting": 1}


def test_decisions_are_ordered_by_when_they_were_made(books):
    books.send("quick", decisions="c", age=1)
    books.send("slow", decisions="a", age=3)
    books.send("slow", decisions="b", age=3.5)  # its earlier request was long on its way
    books.send("quick", rewards="abc")
    books.run()
    books.send("slowest", decisions="z", rewards="z", age=9)
    assert [id_ for id_, _ in books.run()] == list("abcz")


def test_decisions_of_one_moment_from_several_agents_are_all_kept(books):
    ids = [f"{client} {number}" for client in "abc" for number in range(100)]
    for client in "abc":
        books.send(client, decisions=[id_ for id_ in ids if id_[0] == client])
    books.send("clicks", rewards=ids)
    assert books.run() == [(id_, 1) for id_ in ids]


def test_the_time_that_the_server_takes_to_decide_is_no_part_of_the_wait(books):
    books.ledger.add([decision("a", books.now - WAIT)], [])
    books.run(1)
    books.send("clicks", rewards="a")
    assert books.run() == [("a", 1)]


def test_a_click_that_an_agent_still_holds_is_waited_for_but_a_late_one_is_not_taken(books):
    def report():
        books.send("busy", unsent=books.now - began)

    books.send("web", decisions="ab")
    began = books.now
    assert books.run(3 * WAIT, report) == []
    books.send("busy", rewards="a", age=3 * WAIT - 5, unsent=WAIT)
    books.send("busy", rewards="b", age=WAIT, unsent=0)
    assert books.run() == [("a", 1), ("b", -1)]


def test_an_agent_that_has_died_holds_nothing_up_for_long(books):
    books.send("web", decisions="a")
    books.run(50)
    books.send("doomed", unsent=0)
    assert books.run(WAIT - 1) == []
    assert books.run(2) == [("a", -1)]


def test_the_wait_does_not_run_out_while_the_server_is_down(books):
    books.send("web", decisions="abc", unsent=0)
    books.restart(10 * WAIT)
    books.now += 2 * WAIT  # it is slow to start
    assert books.ledger.earlier("a")
    assert books.run(5) == []
    books.send("web", rewards="a", age=10 * WAIT, unsent=0)
    books.ledger.add([], [Reward("b", 1.0, {}, books.now)])  # as HTTP does, with no age
    assert books.run(WAIT, lambda: books.send("web", unsent=0)) == [("a", 1), ("b", 1), ("c", -1)]


def test_the_wait_does_not_run_out_while_the_server_is_suspended(books):
    books.send("web", decisions="a")
    books.now += 10 * WAIT
    assert books.run(1) == []
    books.send("web", rewards="a")
    assert books.run() == [("a", 1)]


def test_a_short_stall_does_not_use_up_a_short_wait():
    deadlines = Deadlines(wait=1, alive_at=0, agents=[])
    for now in np.arange(100, 103, 0.25):
        deadlines.notice_stall(now)
    assert deadlines.overdue_before(deadlines.horizon(103)) == 102
    assert deadlines.overdue_before(deadlines.horizon(104.5)) < 102.9
    assert deadlines.due(102.9) > 104.5


def test_agents_that_were_cut_off_for_long_may_come_back_in_any_order(books):
    books.send("clicks", rewards="a")
    books.run(3 * WAIT)
    books.send("web", decisions="ab", age=3 * WAIT + 1)
    books.run(5)
    books.send("more clicks", rewards="b", age=3 * WAIT)
    assert books.run() == [("a", 1), ("b", 1)]


def test_the_rate_of_clicks_is_true_throughout_though_the_wait_is_5000_decisions(books):
    clicked, per_second = np.random.default_rng(0).random(8000) < 0.1, 5000 // WAIT
    for first in range(0, len(clicked), per_second):
        made = range(first, first + per_second)
        books.send(f"web {first % 3}", decisions=map(str, made))
        books.send("clicks", rewards=[str(n) for n in made if clicked[n]])
        books.run(1)
    assert 2900 < len(books.passed) < 3100
    books.run(WAIT + 1)
    assert books.passed == [(str(n), 1 if click else -1) for n, click in enumerate(clicked)]


def test_the_ledger_forgets_what_has_been_passed_on(books):
    books.send("web", decisions=map(str, range(3000)))
    books.run(3 * WAIT)
    for _ in range(1024):
        books.ledger.tidy(math.inf, math.inf)
    for table in ("decisions", "ids"):
        assert books.ledger.file.read(f"SELECT count(*) FROM {table}") == [(0,)]
