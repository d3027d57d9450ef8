"""Tokens and TLS are never dropped in silence, and the ports behave as their peers expect."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from relay_kit import Client, episode_message, metric, metric_samples, serve, until

from paceline import Agent, PacelineError
from paceline.cli import main
from paceline.relay.client import connection
from paceline.relay.server.settings import Settings
from paceline.relay.server.transport import grpc_port

SIZES = {"obs_dim": 2, "act_dim": 3}
SECRETS = {"token": "open-sesame", "admin_token": "abracadabra"}


@pytest.fixture
def tls():
    if not shutil.which("openssl"):
        pytest.skip("needs the openssl program")
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes "
        "-keyout key.pem -out cert.pem -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(command.split(), check=True, capture_output=True)
    return {"tls_cert": "cert.pem", "tls_key": "key.pem"}


@pytest.mark.parametrize("port", ["address", "metrics_address"])
@pytest.mark.parametrize("guard", [{"token": "secret"}, {"allow_no_token": True}])
def test_a_port_beyond_loopback_needs_tls_or_leave_to_do_without(port, guard, tls):
    given = {**SIZES, **guard, port: "0.0.0.0:0"}  # only checked: a test opens no such port
    with pytest.raises(PacelineError, match=r"in the clear.*allow_no_tls"):
        Settings.gather(given, None)
    for remedy in (tls, {"allow_no_tls": True}):
        assert getattr(Settings.gather(given | remedy, None).access, port) == ("0.0.0.0", 0)


def test_only_loopback_is_taken_for_this_machine():
    local = ["127.0.0.1", "127.8.0.2", "::1", "LocalHost", "0.0.0.0"]
    others = ["192.0.2.1", "10.0.0.1", "2001:db8::1", "localhost.invalid", "127.0.0.1.invalid"]
    assert list(filter(connection.is_this_machine, local + others)) == local


def test_a_client_calls_another_machine_in_the_clear_only_when_told_to(monkeypatch, capsys):
    monkeypatch.setattr(connection, "is_this_machine", lambda host: False)  # a test has only one
    with serve(**SECRETS) as server:
        for player in ({}, {"fallback": lambda obs: 0}):
            with pytest.raises(PacelineError, match=r"in the clear.*allow_no_tls"):
                Agent(server.address, token=SECRETS["token"], **player)
        with Agent(server.address, token=SECRETS["token"], allow_no_tls=True) as agent:
            assert agent.status.connected
        flags = [server.address, "--admin-token", SECRETS["admin_token"]]
        for command in ("status", "promote", "rollback"):
            assert main([command, *flags]) == 1
            assert "--allow-no-tls" in capsys.readouterr().err
        for command in ("status", "promote"):
            assert main([command, *flags, "--allow-no-tls"]) == 0


@pytest.mark.parametrize(
    ("forgotten", "waiver"),
    [
        (["token"], "allow_no_token"),
        (["admin_token"], "allow_no_token"),
        (["tls_cert", "tls_key"], "allow_no_tls"),
    ],
)
def test_a_restart_gives_up_a_protection_only_when_told_to(forgotten, waiver, tls, capsys):
    full = SECRETS | tls
    less = {name: value for name, value in full.items() if name not in forgotten}
    serve(out="run", **full).close()
    for _ in range(2):
        with pytest.raises(PacelineError, match=f"Give it again, as {forgotten[0]}.*{waiver}"):
            serve(out="run", **less).close()
    serve(out="run", **full).close()
    serve(out="run", **less, **{waiver: True}).close()
    assert "now goes without" in capsys.readouterr().err
    serve(out="run", **less).close()


def test_a_token_is_in_no_file_message_or_repr(capsys, caplog):
    with serve(out="run", quiet=False, **SECRETS) as server:
        Agent(server.address, token=SECRETS["token"], cache="cache").close()
    written = [path.read_bytes() for path in Path().rglob("*") if path.is_file()]
    shown = [*capsys.readouterr(), caplog.text, repr(Settings.gather(SIZES | SECRETS, None))]
    for secret in SECRETS.values():
        assert not any(secret in text for text in shown)
        assert not any(secret.encode() in content for content in written)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_refused_as_a_certificate_or_a_cache_without_being_read():
    os.mkfifo("pipe")
    with pytest.raises(PacelineError, match="pipe or device"):
        serve(tls_cert="pipe", tls_key="pipe")
    with serve() as server:
        for keyword in ("tls", "cache"):
            with pytest.raises(PacelineError, match="pipe or device"):
                Agent(server.address, **{keyword: "pipe"})


def test_the_server_pings_a_connection_that_has_no_call_under_way(monkeypatch):
    monkeypatch.setattr(grpc_port, "KEEPALIVE_MS", 100)
    settings_frame, ping, kinds = b"\0\0\0\4\0\0\0\0\0", 6, []
    with serve() as server, socket.create_connection(server.address.split(":"), 10) as peer:
        peer.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + settings_frame)
        with peer.makefile("rb") as frames:
            while ping not in kinds and (head := frames.read(9)):
                frames.read(int.from_bytes(head[:3]))
                kinds.append(head[3])
    assert ping in kinds


def test_opening_the_metrics_port_looks_up_no_host_name():
    called = set()
    sys.setprofile(lambda frame, event, arg: called.add(frame.f_code.co_name))
    try:
        serve().close()
    finally:
        sys.setprofile(None)
    assert "create_server" in called
    assert "getfqdn" not in called


def test_a_new_version_begins_no_new_series_of_metrics():
    with serve() as server:
        client = Client(server.address)
        for version in range(2):
            client.send(episode_message(64, version))
            until(lambda: server.released_version > version)  # noqa: B023
        assert metric(server, "side_version", side="released") == 2
        labels = {name for sample in metric_samples(server) for name in sample.labels}
    assert labels == {"policy", "side", "reason", "code", "status", "event"}
