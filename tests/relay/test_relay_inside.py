"""A server inside a program whose loop never waits."""

import sys
import time

import pytest
from relay_kit import Client, episode_message, serve

from paceline import PacelineError


def test_the_servers_thread_gets_the_gil_back_promptly_from_a_busy_program():
    def pause_often(row):
        for _ in range(100):
            began = time.perf_counter()
            time.sleep(0.001)
            waits.append(time.perf_counter() - began)

    waits = []
    with serve(callback=pause_often) as server:
        Client(server.address).send(episode_message(64))
        deadline = time.monotonic() + 120
        while len(waits) < 100:
            assert time.monotonic() < deadline
    assert sorted(waits)[40] < 0.005  # with Python's own interval, a pause takes 6 ms


def test_the_switch_interval_is_the_programs_own_again_once_its_last_server_has_closed():
    before = sys.getswitchinterval()
    first, second = serve(), serve()
    with pytest.raises(PacelineError, match="port is in use"):
        serve(address=first.address)
    first.close()
    assert sys.getswitchinterval() < before
    second.close()
    assert sys.getswitchinterval() == before


def test_an_interval_that_the_program_sets_while_serving_stays():
    before = sys.getswitchinterval()
    try:
        with serve():
            assert sys.getswitchinterval() < before
            sys.setswitchinterval(0.25)
        assert sys.getswitchinterval() == 0.25
    finally:
        sys.setswitchinterval(before)
