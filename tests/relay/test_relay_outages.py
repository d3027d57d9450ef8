"""Forks, exits, kills and connections that die in silence."""

import http.client
import os
import pickle
import shutil
import socket
import ssl
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress

import pytest
from relay_kit import Client, episode_message, metric, play, recorded, serve, until

from paceline import Agent, PacelineError
from paceline.relay.client import connection

FORK = """
import os, signal, sys, paceline
agent, frozen = paceline.Agent(sys.argv[1]), paceline.Agent(sys.argv[1], frozen=True)
episode = agent.episode()
episode.act([0, 0])
if os.fork():
    episode.end()
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))  # without closing the agent
signal.alarm(30)
assert not agent.status.connected
for call in (agent.episode, lambda: episode.act([0, 0]), episode.end):
    try:
        call()
    except paceline.PacelineError as error:
        print(error, flush=True)
frozen.episode().act([0, 0])
agent.close()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_is_told_to_make_its_own_agent_and_the_parent_sends_all_at_exit():
    with serve() as server:
        said = subprocess.check_output([sys.executable, "-c", FORK, server.address], text=True)
        assert said.count("Make the Agent after the fork") == 3
        assert metric(server, "steps_received_total") == 1


def test_an_agent_refuses_to_be_sent_to_another_process():
    with serve() as server, Agent(server.address) as agent:  # noqa: SIM117
        with pytest.raises(PacelineError, match="one in each process"):
            pickle.dumps(agent)


def test_an_idle_server_saves_what_it_has_learned_and_recorded():
    with serve(checkpoint_every=2, record=True) as server:
        Client(server.address).send(episode_message(64))
        until((server.path / "best.safetensors").exists, 60)
        until(lambda: list(server.path.glob("episodes/*/*.parquet")), 10)
        assert len(recorded(server.path)) == 64
        assert [path.stem for path in server.path.glob("checkpoints/*")] == ["update-000000001"]


class ForgetfulNat(ExitStack):
    """Passes connections on, until it forgets them: they then stay open, and carry nothing."""

    def __init__(self, address):
        super().__init__()
        self.known = set()
        self._port = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.address = f"127.0.0.1:{self._port.getsockname()[1]}"
        threading.Thread(target=self._accept, args=[address.split(":")], daemon=True).start()

    def _accept(self, address):
        with suppress(OSError):
            while True:
                ends = (self._port.accept()[0], socket.create_connection(address))
                self.known.update(map(self.enter_context, ends))
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self._carry, args=pair, daemon=True).start()

    def _carry(self, source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if source in self.known:
                    sink.sendall(data)


def test_an_agent_dials_again_when_its_connection_dies_without_a_reset(monkeypatch):
    impatient = [
        (name, value // 10 if name.endswith("timeout_ms") else value)
        for name, value in connection._CHANNEL_OPTIONS
    ]
    monkeypatch.setattr(connection, "_CHANNEL_OPTIONS", impatient)
    with serve() as server, ForgetfulNat(server.address) as nat, Agent(nat.address) as agent:
        play(agent, 3)
        until(lambda: agent.status.sent == 3)
        nat.known.clear()
        play(agent, 4)
        until(lambda: agent.status.sent == 7, 25)
        assert metric(server, "steps_received_total") == 7


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl program")
def test_a_silent_connection_to_the_tls_metrics_port_blocks_neither_scrapes_nor_close():
    command = (
        "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=test "
        "-addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(command.split(), check=True, capture_output=True)
    server = serve(tls_cert="cert.pem", tls_key="key.pem")
    with socket.create_connection(server.metrics_address.split(":")):
        trusting = ssl.create_default_context(cafile="cert.pem")
        page = http.client.HTTPSConnection(server.metrics_address, timeout=5, context=trusting)
        page.request("GET", "/metrics")
        assert b"paceline_agents" in page.getresponse().read()
        closing = threading.Thread(target=server.close)
        closing.start()
        closing.join(8)
        assert not closing.is_alive()
