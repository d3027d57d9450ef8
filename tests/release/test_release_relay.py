"""Clients of earlier releases can still be served, and their servers' folders carry on."""

import json
import math
import shutil
from importlib.resources import files

import numpy as np
import pyarrow.parquet as pq
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from grpc_tools import protoc
from numpy.testing import assert_allclose
from relay_kit import free_port, until
from release_shared import (
    FIRST,
    SECOND,
    UPDATE_STEPS,
    calling,
    copy_run,
    expected,
    new_server,
    play,
    play_frozen,
    recorded,
    start_server,
    values_of,
)

import paceline
from paceline.wire import relay_pb2 as pb

WEIGHTS = ("parameters", "shift", "scale", "limit")
DTYPES = {1: "?", 2: "u1", 3: "<i4", 4: "<i8", 5: "<f4", 6: "<f8"}


def array(tensor):
    return np.frombuffer(tensor.data, DTYPES[tensor.dtype]).reshape(tensor.shape)


def form(tensor):
    return array(tensor).dtype, array(tensor).shape


def join(call, name):
    """The reply now, and the release's."""
    ((request, reply),) = recorded(name, "Join")
    return pb.JoinReply.FromString(call("Join", request)), pb.JoinReply.FromString(reply)


def replay(call, name, method, key=None, **caller):
    """The recorded bytes stay whole: a field that is appended replaces the earlier one."""
    request_type, reply_type = getattr(pb, f"{method}Request"), getattr(pb, f"{method}Reply")
    patch = request_type(caller=pb.Caller(**caller)).SerializeToString()
    return [
        (reply_type.FromString(call(method, request + patch)), reply_type.FromString(reply))
        for request, reply in recorded(name, key or method)
    ]


def assert_recording_has(run, columns):
    table = pq.read_table(run / "episodes")
    table = table.sort_by([("episode", "ascending"), ("step", "ascending")])
    for name, (kind, values) in columns.items():
        assert str(table.schema.field(name).type) == kind, name
        if name.startswith("action"):  # the only columns that a server computes
            assert_allclose(table[name].to_pylist(), values, atol=1e-5, err_msg=name)
        else:
            assert table[name].to_pylist() == values, name


def assert_graph_gives_the_recorded_log_probs(graph, weights, name):
    """Follows "Acting in the client" in docs/protocol.md."""
    import onnxruntime  # after conftest.py has turned its telemetry off

    session = onnxruntime.InferenceSession(graph)
    steps = pb.ExchangeRequest.FromString(recorded(name, "Exchange")[0][0]).fragments
    parameters, shift, scale, limit = (array(getattr(weights, part)) for part in WEIGHTS)
    feed = {
        "features": np.clip((array(steps.inputs.features) - shift) * scale, -limit, limit),
        "pixels": array(steps.inputs.pixels),
        "memory": array(steps.inputs.memory),
    }
    for value in session.get_inputs():
        if value.name not in feed:
            start = int(value.name.removeprefix("parameters_"))
            feed[value.name] = parameters[start:][: math.prod(value.shape)].reshape(value.shape)
    logits, memory = session.run(["outputs", "next_memory"], feed)
    log_probs = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    chosen = np.take_along_axis(log_probs, array(steps.actions).astype(int), 1)[:, 0]
    assert_allclose(chosen, array(steps.log_probs), atol=1e-5)
    assert_allclose(memory[0], feed["memory"][1], atol=1e-5)


@pytest.mark.parametrize("name", ["masks", "nested", "lstm"])
def test_a_released_agent_is_served_and_learned_from(name):
    # The recorded weights are those of a model that divides images by their bound.
    options = {"steps": UPDATE_STEPS, "normalize_images": False}
    with new_server(name, **options) as server, calling(server.address) as call:
        now, old = join(call, name)
        assert now.policy == old.policy
        assert json.loads(now.blueprint).items() >= json.loads(old.blueprint).items()
        for field in ("fragment_len", "whole_episodes", "reward_window", "max_message_bytes"):
            assert getattr(now.terms, field) == getattr(old.terms, field)
        assert now.terms.longest_fragment >= UPDATE_STEPS
        assert now.weights.version == 0
        if name == "lstm":
            assert_graph_gives_the_recorded_log_probs(now.graph, old.weights, name)

        for reply, _ in replay(call, name, "Exchange", server=now.server):
            assert (reply.intake, reply.too_old) == (pb.TAKEN, 0)
        (row,) = server.wait(60).history
        assert (row["TotalEnvInteracts"], row["Episodes"], row["Dropped"]) == (UPDATE_STEPS, 3, 0)
        assert row["AverageEpRet"] == pytest.approx(0.5 * UPDATE_STEPS / 3)

        last, _ = replay(call, name, "Exchange", server=now.server)[-1]
        assert (last.intake, last.weights.version) == (pb.FINISHED, 1)
        for part in WEIGHTS:
            forms = {form(getattr(reply.weights, part)) for reply in (old, now, last)}
            assert len(forms) == 1, part
        assert last.weights.parameters != now.weights.parameters
    assert_recording_has(server.path, expected(f"recording-{name}"))


@pytest.mark.parametrize("name", ["masks", "nested"])
def test_a_server_acts_for_a_released_client_and_learns(name):
    with new_server(name, steps=6) as server, calling(server.address) as call:
        replies = replay(call, name, "Act", server=join(call, name)[0].server)
        (row,) = server.wait(60).history
    assert (row["TotalEnvInteracts"], row["Episodes"], row["AverageEpRet"]) == (6, 2, 4.5)
    for now, old in replies:
        assert now.intake == pb.TAKEN
        for action, released in zip(now.actions, old.actions, strict=True):
            assert list(map(form, action.leaves)) == list(map(form, released.leaves))


def test_the_stored_recording_reads():
    columns = expected("recording-masks")
    assert columns.keys() >= {
        *("policy", "client", "episode", "step", "features", "mask", "action", "flat_action"),
        *("log_prob", "version", "reward", "terminated", "truncated", "final_features"),
    }
    assert_recording_has(FIRST / "runs/served", columns)


def test_the_stored_server_starts_again_with_its_policy():
    with start_server(out=copy_run("served")) as server, calling(server.address) as call:
        now, old = join(call, "masks")
        replies = replay(call, "masks", "Act", "FrozenAct", server=now.server)
    assert now.weights.version == 1
    # An agent that outlives its server joins again only if nothing in this has changed.
    assert json.loads(now.blueprint) == json.loads(old.blueprint)
    assert [reply.actions for reply, _ in replies] == [reply.actions for _, reply in replies]


def test_the_stored_server_keeps_its_sequence_numbers():
    run = copy_run("served")
    with start_server(out=run) as server, calling(server.address) as call:
        replies = replay(call, "masks", "Exchange", server=join(call, "masks")[0].server)
    assert {reply.intake for reply, _ in replies} == {pb.TAKEN}
    assert pq.read_table(run / "episodes").num_rows == UPDATE_STEPS

    with start_server(out=run) as server, calling(server.address) as call:
        replay(call, "masks", "Exchange", server=join(call, "masks")[0].server, client="another")
        history = server.wait(60).history
    assert [row["TotalEnvInteracts"] for row in history] == [UPDATE_STEPS, 2 * UPDATE_STEPS]
    assert pq.read_table(run / "episodes").num_rows == 2 * UPDATE_STEPS


def test_a_stored_server_has_its_releases_and_its_latest_version():
    old, run = expected("canary"), copy_run("canary")
    files = {"first": "version-0", "released": f"version-{old['released_version']}"}
    for key, file in files.items():
        policy = paceline.load(run / f"releases/policy=agent/{file}.safetensors")
        assert_allclose(values_of(policy, old["prompts"]), old[key], atol=1e-4)
    assert_recording_has(run, expected("recording-canary"))

    with start_server(out=run) as server:
        assert server.released_version == old["released_version"]
        with paceline.Agent(server.address, frozen=True) as agent:
            assert play_frozen(agent, old["prompts"]) == old["frozen"]
        assert server.rollback() == 0

    with start_server(out=shutil.copytree(SECOND / "runs/canary", "again")) as server:
        assert server.promote() == old["latest_version"]
    policy = paceline.load("again")
    assert_allclose(values_of(policy, old["prompts"]), old["latest"], atol=1e-4)


def test_a_stored_servers_folder_loads_as_its_release():
    old, policy = expected("canary"), paceline.load(SECOND / "runs/canary")
    assert_allclose(values_of(policy, old["prompts"]), old["released"], atol=1e-4)


def test_a_stored_cache_plays_alone_and_then_teaches_its_server():
    old, run, rows = expected("canary"), copy_run("canary"), []
    address, cache = f"127.0.0.1:{free_port()}", shutil.copy(SECOND / "cache.safetensors", ".")
    assert play(paceline.load(cache), old["prompts"], True) == old["frozen"]
    with paceline.Agent(address, cache=cache, frozen=True, timeout=0) as agent:
        assert play_frozen(agent, old["prompts"]) == old["frozen"]

    with paceline.Agent(address, cache=cache, timeout=0) as agent:
        assert agent.policy_version == old["released_version"]
        episode = agent.episode()
        for _ in range(UPDATE_STEPS):
            episode.act(np.zeros(3, np.float32))
            episode.reward(1)
        episode.end()
        with paceline.Server(address=address, out=run, callback=rows.append, quiet=True):
            until(lambda: rows)
    epochs = [row["Epoch"] for row in paceline.Run(run).history]
    assert epochs[: len(old["history"]) + 1] == list(range(1, len(old["history"]) + 2))
    _, steps = expected("recording-canary")["step"]
    assert pq.read_table(run / "episodes").num_rows == len(steps) + UPDATE_STEPS


def test_a_stored_recording_fills_a_replay_buffer_and_can_be_imitated():
    run, (_, steps) = copy_run("canary"), expected("recording-canary")["step"]
    options = {"hidden": [4], "quiet": True, "steps": 32}
    replaying = paceline.train("release_tasks:Corridor", algo="dqn", replay_from=run, **options)
    assert replaying.history[-1]["ReplaySize"] >= len(steps) + 32
    assert paceline.imitate(run, **options).policy.act(np.zeros(3), mask=[0, 1, 0]) == 1


def compile_proto(folder):
    assert protoc.main(["protoc", f"-I{folder}", "-orelay.bin", "relay.proto"]) == 0
    with open("relay.bin", "rb") as file:
        return FileDescriptorSet.FromString(file.read()).file[0]


def declarations(proto):
    found = {("package", proto.package, proto.syntax)}
    for message in proto.message_type:
        found |= {
            (message.name, f.name, f.number, f.type, f.type_name, f.label, f.proto3_optional)
            for f in message.field
        }
    for enum in proto.enum_type:
        found |= {(enum.name, value.name, value.number) for value in enum.value}
    for service in proto.service:
        found |= {
            (service.name, m.name, m.input_type, m.output_type, *streaming(m))
            for m in service.method
        }
    return found


def streaming(method):
    return method.client_streaming, method.server_streaming


@pytest.mark.parametrize("release", [FIRST, SECOND], ids=lambda release: release.name)
def test_the_protocol_has_only_grown(release):
    released = declarations(compile_proto(release))
    assert released <= declarations(compile_proto(files("paceline") / "wire"))
    assert released <= declarations(FileDescriptorProto.FromString(pb.DESCRIPTOR.serialized_pb))
