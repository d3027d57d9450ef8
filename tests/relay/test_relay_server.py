"""Starting, guarding, stopping and restarting a server."""

import http.client
import json
import math
import shutil
import socket
import ssl
import subprocess
import threading
import urllib.error
from pathlib import Path

import grpc
import gymnasium
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from gymnasium import spaces
from hosts import STOP, signal_terminal
from relay_kit import (
    ACTIONS,
    OBS,
    OBSERVATIONS,
    Client,
    channel_to,
    episode_message,
    free_port,
    metric,
    play,
    serve,
    serve_command,
    until,
)

import paceline
from paceline import Agent, PacelineError, Server
from paceline.data.model_spec import ModelSpec
from paceline.data.spaces import ActionLayout, ObservationLayout
from paceline.relay.server.intake.experience_queue import ExperienceQueue
from paceline.relay.server.options import ServeOptions
from paceline.relay.server.transport.access import Access
from paceline.runs.config_file import read_toml
from paceline.runs.progress import open_table
from paceline.wire import relay_pb2 as pb
from paceline.wire.codec import decode_fragments
from paceline.wire.protocol import SERVICE
from paceline.wire.tensors import pack

LOCAL = {"address": "127.0.0.1:0", "quiet": True}


def read_rows(path):
    with open_table(path) as table:
        return list(table.rows())


def play_episode(agent, env):
    episode, (obs, _) = agent.episode(), env.reset()
    terminated = truncated = False
    while not (terminated or truncated):
        obs, reward, terminated, truncated, _ = env.step(episode.act(obs))
        episode.reward(reward)
    episode.end() if terminated else episode.truncate(obs)
    return episode.steps


@pytest.mark.parametrize(
    ("algo", "layer_norm"), [("ppo", False), ("ppo", True), ("reinforce", False), ("vpg", False)]
)
def test_an_agent_teaches_the_server_which_action_pays(algo, layer_norm):
    options = {"algo": algo, "steps": 1500, "lr": 0.03, "episodes_per_update": 64}
    with serve(layer_norm=layer_norm, **options) as server, Agent(server.address, seed=0) as agent:
        while not agent.status.finished:
            version = agent.policy_version
            for side in [-1, 1] * 64:
                episode = agent.episode()
                episode.reward(episode.act(OBS + side) == 1 + side)
                episode.end()
            until(lambda: agent.policy_version > version or agent.status.finished)  # noqa: B023
        policy = server.wait().policy
    assert [policy.act(OBS - 1), policy.act(OBS + 1)] == [0, 2]


def test_a_served_run_learns_cartpole():
    """The agent waits for each update, so the data is fresh however busy the machine is."""
    env, options = gymnasium.make("CartPole-v1"), {"num_envs": 16, "rollout_len": 64}
    env.reset(seed=0)
    with (
        Server(spaces_from="CartPole-v1", steps=30_000, **LOCAL, **options) as server,
        Agent(server.address, seed=0) as agent,
    ):
        while not agent.status.finished:
            version, steps = agent.policy_version, 0
            while steps < 16 * 64:
                steps += play_episode(agent, env)
            until(lambda: agent.policy_version > version or agent.status.finished)  # noqa: B023
        policy = server.wait().policy
    assert paceline.evaluate(policy, "CartPole-v1", 20).mean_return > 200  # a random one gets 22


def test_a_served_turn_based_game_gets_the_defaults_of_a_local_one():
    game = "classic/tictactoe-v3"
    run = paceline.train(game, steps=1, actors=0, quiet=True)
    with Server(spaces_from=game, steps=1, **LOCAL) as server:
        local, served = (read_toml(path / "config.toml") for path in (run.path, server.path))
    assert (served["ent_coef"], served["gamma"], served["hidden"]) == (0.2, "auto", [])
    different = {name for name in local.keys() & served.keys() if local[name] != served[name]}
    assert different <= {"algo", "max_lag"}  # ippo is another name for ppo


def test_named_policies_train_apart_on_one_server():
    seen = {"walker": OBSERVATIONS, "talker": spaces.Discrete(4)}
    with serve(seen, {"walker": spaces.Box(-1, 1, (2,)), "talker": ACTIONS}, steps=192) as server:
        with pytest.raises(PacelineError, match=r"\['walker', 'talker'\].*Did you mean 'walker'"):
            Agent(server.address, policy="walkr")
        for name, obs, episodes in (("walker", OBS, 2), ("talker", 3, 1)):
            with Agent(server.address, policy=name) as agent:
                for _ in range(episodes):
                    play(agent, 64, obs)
        run = server.wait()
        versions = [metric(server, "policy_version", policy=name) for name in seen]
    assert versions == [2, 1]
    assert run.history[-1]["AverageEpRet/talker"] == 64
    assert run.policy.act(OBS, agent="walker").shape == (2,)


def test_the_handshake_checks_spaces_and_version():
    with serve() as server:
        Agent(server.address, observation_space=OBSERVATIONS, action_space=ACTIONS).close()
        with pytest.raises(PacelineError, match=r"action_space .* is Discrete\(3\)"):
            Agent(server.address, action_space=spaces.Discrete(4))
        with pytest.raises(grpc.RpcError, match="speaks protocol 2"):
            Client(server.address).call("Join", pb.JoinRequest(protocol=2))
        with pytest.raises(grpc.RpcError, match="nested too deeply"):
            Client(server.address).call(
                "Join", pb.JoinRequest(protocol=1, action_space="[" * 10**5)
            )


def test_only_a_client_that_would_run_an_unknown_kind_of_layer_is_refused():
    def join(*kinds):
        return client.call("Join", pb.JoinRequest(protocol=1, acts_locally=True, layer_kinds=kinds))

    with serve(layer_norm=True) as server:
        client = Client(server.address)
        # A client from before layer norm names no kinds at all.
        for kinds, lacking in (((), "layer_norm"), (["layer_norm", "lstm"], "dense")):
            with pytest.raises(grpc.RpcError, match=f"cannot run: {lacking}. Upgrade") as refusal:
                join(*kinds)
            assert refusal.value.code() is grpc.StatusCode.FAILED_PRECONDITION
        assert join("dense", "layer_norm").HasField("weights")
        assert client.act(pb.Turn(observation=[pack(OBS)])).actions[0].leaves


def test_a_wrong_token_is_refused_and_the_right_one_never_stored(monkeypatch):
    with serve(token="1e5") as server:
        for token in (None, "1e6"):
            with pytest.raises(PacelineError, match="token is missing or wrong"):
                Agent(server.address, token=token)
            with pytest.raises(urllib.error.HTTPError, match="401"):
                metric(server, "agents", token=token)
        monkeypatch.setenv("PACELINE_TOKEN", "1e5")
        with Agent(server.address) as agent:
            play(agent, 3)
        assert metric(server, "steps_received_total", token="1e5") == 3
        assert metric(server, "refusals_total", token="1e5", code="UNAUTHENTICATED") == 2
    assert all("1e5" not in (server.path / name).read_text() for name in ("config.toml", "run.log"))


@pytest.mark.parametrize("option", ["address", "metrics_address"])
def test_listening_beyond_loopback_needs_a_token_or_a_flag(option):
    everywhere = {option: "0.0.0.0:0", "allow_no_tls": True}  # a test opens no such port
    with pytest.raises(PacelineError, match="Set a token"):
        Access(ServeOptions.parse(everywhere), None)
    for flag, token in ((True, None), (False, "secret")):
        access = Access(ServeOptions.parse({**everywhere, "allow_no_token": flag}), token)
        assert getattr(access, option) == ("0.0.0.0", 0)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl program")
def test_tls_serves_only_agents_that_trust_the_certificate():
    for name in ("ours", "other"):
        command = (
            f"openssl req -x509 -newkey rsa:2048 -nodes -keyout {name}.key -out {name}.pem "
            "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
        )
        subprocess.run(command.split(), check=True, capture_output=True)
    with pytest.raises(PacelineError, match="its own key"):
        serve(tls_cert="ours.pem", tls_key="other.key")
    with serve(tls_cert="ours.pem", tls_key="ours.key") as server:
        for tls in (False, "other.pem"):
            with pytest.raises(PacelineError, match="TLS"):
                Agent(server.address, tls=tls, timeout=0.2)
        with Agent(server.address, tls="ours.pem") as agent:
            play(agent, 3)
        trusting = ssl.create_default_context(cafile="ours.pem")
        page = http.client.HTTPSConnection(server.metrics_address, context=trusting)
        page.request("GET", "/metrics")
        assert b'received_total{policy="agent"} 3.0' in page.getresponse().read()


def test_a_port_in_use_is_an_error_that_leaves_nothing_behind():
    spare = f"127.0.0.1:{free_port()}"
    with serve() as first:
        for taken in ({"address": first.address}, {"metrics_address": first.metrics_address}):
            with pytest.raises(PacelineError, match="port is in use"):
                serve(out="second", **{"address": spare} | taken)
        with pytest.raises(PacelineError, match="Another trainer"):
            serve(out=first.path, address=spare)
    assert not Path("second").exists()
    for address in (spare, first.address):
        socket.create_server(("127.0.0.1", int(address.split(":")[1]))).close()


def test_health_needs_no_token_and_tells_of_a_failed_run(caplog):
    def status():
        request = health_pb2.HealthCheckRequest(service=SERVICE)
        return health_pb2_grpc.HealthStub(channel_to(server.address)).Check(request).status

    with serve(token="secret", callback=lambda row: 1 / 0) as server:
        assert status() == health_pb2.HealthCheckResponse.SERVING
        with Agent(server.address, token="secret") as agent:
            play(agent, 64)
        with pytest.raises(ZeroDivisionError):
            server.wait()
        assert status() == health_pb2.HealthCheckResponse.NOT_SERVING
        agent = Agent(server.address, token="secret")
        play(agent, 5)
        until(lambda: "has stopped training" in caplog.text)
        assert agent.status.buffered == 5
        agent.close(timeout=0)


def test_steps_past_max_lag_are_dropped_and_counted():
    rows = []
    with serve(max_lag=1, callback=rows.append) as server:
        client = Client(server.address)
        for version in (0, 0):
            client.send(episode_message(64, version))
        until(lambda: len(rows) == 2)
        assert client.send(episode_message(64, 0)).too_old == 64
        assert client.send(episode_message(74, versions=np.repeat([0, 1], [10, 64]))).too_old == 10
        until(lambda: len(rows) == 3)
        assert metric(server, "steps_dropped_total", reason="too_old") == 74
        assert (metric(server, "policy_lag"), metric(server, "agents")) == (1, 1)
    assert [(row["PolicyLag"], row["Dropped"]) for row in rows] == [(0, 0), (1, 0), (1, 74)]
    assert (rows[-1]["TotalEnvInteracts"], rows[-1]["EpLen"]) == (192, 74)


def test_a_full_queue_drops_what_came_before_the_latest_update_and_else_pushes_back():
    def hold(row):
        rows.append(row)
        turns.acquire(timeout=60)

    rows, turns = [], threading.Semaphore(0)
    with serve(queue_steps=128, callback=hold, steps=256) as server:
        client = Client(server.address)
        client.send(episode_message(64))
        until(lambda: rows)
        intakes = [client.send(episode_message(64)).intake for _ in range(3)]
        turns.release()
        until(lambda: len(rows) == 2)
        intakes += [client.send(episode_message(64, 2)).intake for _ in range(3)]
        turns.release(3)
        server.wait()
    assert intakes == [pb.TAKEN, pb.TAKEN, pb.FULL, pb.TAKEN, pb.CROWDED, pb.FULL]
    assert [(row["PolicyLag"], row["Dropped"]) for row in rows] == [(0, 0), (1, 0), (0, 64), (1, 0)]


def test_a_burst_feeds_only_three_updates_while_other_steps_are_coming():
    queue = ExperienceQueue(size=4, counts_fragments=False, capacity=100, max_lag=64)
    spec = ModelSpec(("agent",), ObservationLayout(OBSERVATIONS), ActionLayout(ACTIONS))
    for _ in range(5):
        queue.add(decode_fragments(episode_message(4), spec, pb.Terms(longest_fragment=4)))
    while queue.take(100, leftovers=False):
        queue.advance(queue.version + 1)
    assert (queue.version, queue.steps) == (3, 8)
    assert len(queue.take(100, leftovers=True)) == 4


class KeepWeights(paceline.Algorithm):
    def metrics(self, steps, options):
        return {"Weight": steps.weights.mean()}


def test_steps_count_less_where_the_policy_that_acted_favoured_them_more():
    with serve(algo=KeepWeights, steps=64) as server:
        Client(server.address).send(episode_message(64, log_probs=np.zeros(64, np.float32)))
        assert server.wait().history[0]["Weight"] == pytest.approx(1 / 3, abs=0.01)


def test_a_request_sent_again_counts_once_even_after_a_restart():
    rows = []
    with serve(out="run", callback=rows.append) as server:
        first = Client(server.address)
        for _ in range(2):
            first.send(episode_message(64), sequence=1)
        assert metric(server, "steps_received_total") == 64
        until(lambda: rows)
    with Server(out="run", address=server.address, steps=128, quiet=True) as server:
        first.channel = channel_to(server.address)
        with pytest.raises(grpc.RpcError, match="Join again"):
            first.send(episode_message(64), sequence=1)
        again = Client(server.address)
        again.send(episode_message(70), sequence=1)
        again.send(episode_message(64, version=99), sequence=2)
        history = server.wait().history
    assert [(row["TotalEnvInteracts"], row["PolicyLag"]) for row in history] == [(64, 0), (128, 0)]


def test_agents_outlive_a_server_that_is_killed_in_mid_episode():
    def learned():
        return sum(row["Episodes"] for row in read_rows(Path("run/progress.txt")))

    listen = ("--address", f"127.0.0.1:{free_port()}", "--out", "run")
    settings = "--obs-dim 2 --act-dim 3 --num-envs 4 --rollout-len 16 --checkpoint-every 0"
    with serve_command(*listen, *settings.split()) as (_, address):
        agent = Agent(address)
        play(agent, 64)
        until(lambda: Path("run/best.safetensors").exists() and agent.policy_version == 1)
        episode = agent.episode()
        for _ in range(32):
            episode.act(OBS)
    until(lambda: not agent.status.connected)
    for _ in range(32):
        assert episode.act(OBS) in ACTIONS
    episode.reward(5, step=0)
    episode.end()

    with serve_command(*listen) as (process, _):
        until(lambda: agent.policy_version == 2 and learned() == 2)
        agent.close()
        signal_terminal(process, STOP)
        assert process.wait() == 128 + STOP
    rows = [
        (r["TotalEnvInteracts"], r["AverageEpRet"]) for r in read_rows(Path("run/progress.txt"))
    ]
    assert rows == [(64, 64), (128, 5)]
    assert (agent.status.sent, agent.status.dropped) == (128, 0)


def test_a_restart_refuses_what_the_checkpoint_cannot_carry_on_with():
    serve(out="run").close()
    before = Path("run/config.toml").read_text()
    for change, reason in (({"actions": spaces.Discrete(4)}, "differ"), ({"algo": "vpg"}, "ppo")):
        with pytest.raises(PacelineError, match=reason):
            serve(out="run", **change)
    assert Path("run/config.toml").read_text() == before
    with pytest.raises(PacelineError, match="paceline serve --out run"):
        paceline.resume("run")


def spec_of(policy="", **options):
    with Server(**LOCAL | options) as server:
        return json.loads(Client(server.address, policy=policy).joined.blueprint)


def test_spaces_come_from_an_environment_from_sizes_or_from_a_file():
    assert spec_of(spaces_from="CartPole-v1")["observation_space"]["shape"] == [4]
    listener = spec_of("listener_0", spaces_from="mpe2:mpe/simple_speaker_listener-v4")
    assert listener["action_space"]["n"] == 5
    assert spec_of(obs_dim=3, act_dim=2, discrete=False)["action_space"]["high"] == [1]
    Path("serve.toml").write_text(
        """
        [spaces.arm]
        observation_space = {type = "Dict", items = {angle = {type = "Box", shape = [2]}}}
        action_space = {type = "Box", shape = [2], low = [0, -inf], high = 4}
        """
    )
    assert spec_of("arm", config="serve.toml")["action_space"]["low"] == [0, None]
    assert spec_of(config="serve.toml", obs_dim=1, act_dim=7)["action_space"]["n"] == 7


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({}, "exactly one way"),
        ({"obs_dim": 2}, "exactly one way"),
        ({"obs_dim": 2, "act_dim": 2, "spaces_from": "CartPole-v1"}, "exactly one way"),
        ({"observation_space": 4, "action_space": ACTIONS}, "observation_space is not a space"),
        ({"observation_space": {"a": ACTIONS}, "action_space": {"b": ACTIONS}}, "name the same"),
        ({"observation_space": spaces.Text(4), "action_space": ACTIONS}, "not supported"),
        ({"obs_dim": 2, "act_dim": 2, "algo": "mappo"}, "global state"),
        ({"obs_dim": 10**4, "act_dim": 2, "max_message_mb": 0.05}, "Raise max_message_mb"),
        ({"obs_dim": 2, "act_dim": 2, "tls_key": "key.pem"}, "both"),
        ({"obs_dim": 2, "act_dim": 2, "adress": "x"}, "Did you mean 'address'"),
    ],
)
def test_a_server_that_cannot_start_says_why_and_writes_nothing(options, reason):
    with pytest.raises(PacelineError, match=reason):
        Server(**LOCAL | options)
    assert not Path("runs").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_relayrl_config_sets_the_algorithm_and_address_and_names_the_rest(encoding, capsys):
    port = free_port()
    settings = {"discrete": False, "with_vf_baseline": False, "seed": 4, "traj_per_epoch": 3}
    settings |= {"gamma": 0.9, "lam": 0.8, "pi_lr": 3e-4, "vf_lr": 1e-2, "train_vf_iters": 7}
    config = {
        "_comment1": "ignored without a word",
        "algorithms": {"REINFORCE": settings, "PPO": {"clip_ratio": 0.1}},
        "server": {"training_server": {"prefix": "tcp://", "host": "localhost", "port": str(port)}},
        "max_traj_length": 1000,
    }
    Path("config.json").write_text(json.dumps(config, indent=2), encoding, newline="\r\n")
    with Server(config="config.json", obs_dim=2, act_dim=1, seed=5) as server:
        assert server.address == f"127.0.0.1:{port}"
    stored = read_toml(server.path / "config.toml")
    names = ("algo", "seed", "episodes_per_update", "gamma", "lam", "lr", "vf_lr", "vf_iters")
    assert [stored[name] for name in names] == ["vpg", 5, 3, 0.9, 0.8, 3e-4, 1e-2, 7]
    assert stored["hidden"] == [128, 128]
    assert math.isfinite(paceline.load(server.path).act(OBS)[0])
    ignored = "config.json: algorithms.PPO, server.training_server.prefix, max_traj_length\n"
    assert ignored in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "reason"),
    [("{", "not valid JSON"), ("[]", "not a RelayRL"), ("[" * 10**5, "too deeply")],
    ids=["cut off", "another kind", "deep"],
)
def test_a_broken_relayrl_config_is_refused(text, reason):
    Path("config.json").write_text(text)
    with pytest.raises(PacelineError, match=reason):
        Server(config="config.json", obs_dim=2, act_dim=2)


def test_a_server_carries_on_with_its_own_algorithm_file_and_its_evaluation():
    Path("mine.py").write_text("import paceline\n\nclass Mine(paceline.Algorithm): ...\n")
    shared = {"address": "127.0.0.1:0", "out": "run", "quiet": True}
    paceline.Server(spaces_from="CartPole-v1", algo="mine.py:Mine", eval_every=50, **shared).close()
    paceline.Server(algo="mine.py:Mine", **shared).close()
    with pytest.raises(PacelineError, match="was trained with Mine"):
        paceline.Server(algo="vpg", **shared)
