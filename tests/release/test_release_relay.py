"""What the servers and agents of earlier releases stored still opens, and carries on."""

import shutil
from importlib.resources import files

import numpy as np
import pyarrow.parquet as pq
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from grpc_tools import protoc
from numpy.testing import assert_allclose
from relay_kit import Client, episode_message, free_port, until
from release_shared import (
    FIRST,
    SECOND,
    UPDATE_STEPS,
    copy_run,
    expected,
    play,
    play_frozen,
    start_server,
    values_of,
)

import paceline
from paceline.wire import relay_pb2 as pb


def assert_recording_has(run, columns):
    table = pq.read_table(run / "episodes")
    table = table.sort_by([("episode", "ascending"), ("step", "ascending")])
    for name, (kind, values) in columns.items():
        assert str(table.schema.field(name).type) == kind, name
        if name.startswith("action"):  # the only columns that a server computes
            assert_allclose(table[name].to_pylist(), values, atol=1e-5, err_msg=name)
        else:
            assert table[name].to_pylist() == values, name


def test_the_stored_recording_reads():
    columns = expected("recording-masks")
    assert columns.keys() >= {
        *("policy", "client", "episode", "step", "features", "mask", "action", "flat_action"),
        *("log_prob", "version", "reward", "terminated", "truncated", "final_features"),
    }
    assert_recording_has(FIRST / "runs/served", columns)


def test_the_stored_server_starts_again_with_its_policy():
    prompts, policy = expected("served")["prompts"], paceline.load(FIRST / "runs/served")
    with (
        start_server(out=copy_run("served")) as server,
        paceline.Agent(server.address, frozen=True) as agent,
    ):
        assert agent.policy_version == 1
        assert play_frozen(agent, prompts) == play(policy, prompts, True)


def test_the_stored_server_keeps_its_sequence_numbers():
    run, (_, senders) = copy_run("served"), expected("recording-masks")["client"]
    features = np.zeros((UPDATE_STEPS, 3), np.float32)
    steps = episode_message(UPDATE_STEPS, version=1, features=features)
    with start_server(out=run) as server:
        assert Client(server.address, senders[0]).send(steps, sequence=1).intake == pb.TAKEN
    assert pq.read_table(run / "episodes").num_rows == UPDATE_STEPS

    with start_server(out=run) as server:
        Client(server.address, "another").send(steps, sequence=1)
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


def test_the_protocol_has_only_grown():
    released = declarations(compile_proto(SECOND))
    assert released <= declarations(compile_proto(files("paceline") / "wire"))
    assert released <= declarations(FileDescriptorProto.FromString(pb.DESCRIPTOR.serialized_pb))
