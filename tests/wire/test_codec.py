"""Experience as messages, whole and damaged."""

import subprocess
import sys
from pathlib import Path

import numpy as np
from google.protobuf import descriptor_pb2
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st
from relay_kit import ROOT
from strategies import BATCH_SPEC, any_batch

from paceline.data.sources import Source
from paceline.wire import relay_pb2 as pb
from paceline.wire.codec import decode_fragments, encode_fragments
from paceline.wire.protocol import RelayError
from paceline.wire.tensors import unpack

CONFIG = pb.Terms(longest_fragment=8)


def decode_or_refuse(data):
    """Whatever is let through must be fit for the learner."""
    try:
        batch = decode_fragments(pb.Fragments.FromString(data), BATCH_SPEC, CONFIG)
    except (DecodeError, RelayError):
        return
    actions, *outcomes = map(batch.column, ("actions", "rewards", "log_probs"))
    numbers = (*batch.inputs(), actions, *outcomes, *batch.finished_episodes())
    assert all(np.isfinite(array).all() for array in numbers)
    assert ((actions[:, :2] >= 0) & (actions[:, :2] < [2, 3])).all()
    assert BATCH_SPEC.actions.legal(actions, batch.column("masks")).all()
    assert batch.ends().sum() == len(batch.heads)


@given(any_batch())
def test_fragments_reach_the_learner_as_they_were_sent(sent):
    message = pb.Fragments.FromString(encode_fragments(sent).SerializeToString())
    batch, endings = decode_fragments(message, BATCH_SPEC, CONFIG), sent.heads["endings"]
    for name in ("features", "pixels", "rnn_state"):
        inputs = np.concatenate([sent.steps[name], sent.finals[name][endings != pb.TERMINATED]])
        np.testing.assert_array_equal(getattr(batch.inputs(), name), inputs)
    for name in ("masks", "actions", "log_probs", "rewards", "versions"):
        np.testing.assert_array_equal(batch.column(name), sent.steps[name])
    assert batch.heads.tolist() == sent.heads.tolist()
    assert (np.flatnonzero(batch.ends()) + 1).tolist() == sent.heads["lengths"].cumsum().tolist()
    assert batch.bootstrapped.tolist() == (endings != pb.TERMINATED).tolist()
    _, lengths = batch.finished_episodes()
    assert lengths.tolist() == (3 + sent.heads["lengths"][endings > 0]).tolist()


@given(any_batch())
def test_the_source_of_a_step_travels_as_a_negative_version(sent):
    count = len(sent)
    sent.steps["sources"] = np.resize([Source.RECORDED, Source.EXPIRED, Source.POLICY], count)
    sent.steps["versions"] = 7
    message = encode_fragments(sent)
    assert unpack(message.versions, "versions").tolist() == np.resize([-2, -3, 7], count).tolist()
    batch = decode_fragments(message, BATCH_SPEC, CONFIG)
    assert batch.steps["sources"].tolist() == sent.steps["sources"].tolist()
    assert batch.steps["versions"].tolist() == np.resize([0, 0, 7], count).tolist()


@settings(max_examples=300)
@given(any_batch(), st.lists(st.tuples(st.integers(0, 10**4), st.binary(max_size=4)), max_size=4))
def test_damaged_bytes_are_refused_or_harmless(sent, edits):
    data = bytearray(encode_fragments(sent).SerializeToString())
    for place, new in edits:
        data[place % len(data) : place % len(data) + (len(new) or 1)] = new
    decode_or_refuse(bytes(data))


@settings(max_examples=300)
@given(any_batch(), st.data())
def test_a_tensor_of_any_type_shape_or_content_is_refused_or_harmless(sent, data):
    message = encode_fragments(sent)
    parts = (message, message.inputs, message.finals)
    tensors = [t for part in parts for _, t in part.ListFields() if isinstance(t, pb.Tensor)]
    tensor = tensors[data.draw(st.integers(0, len(tensors) - 1))]
    part = data.draw(st.sampled_from(["dtype", "shape", "data"]))
    if part == "dtype":
        tensor.dtype = data.draw(st.integers(0, 8))
    elif part == "shape":
        sizes = st.sampled_from([0, 1, 2, 2**32 - 1])
        tensor.shape[:] = data.draw(st.lists(sizes, max_size=10))
        tensor.data = data.draw(st.sampled_from([b"", tensor.data]))
    else:
        tensor.data = data.draw(st.binary(min_size=len(tensor.data), max_size=len(tensor.data)))
    decode_or_refuse(message.SerializeToString())


def test_the_generated_code_matches_the_proto_file():
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT / 'src'}", "-ofresh.bin"]
    subprocess.run([*protoc, "paceline/wire/relay.proto"], check=True)
    (fresh,) = descriptor_pb2.FileDescriptorSet.FromString(Path("fresh.bin").read_bytes()).file
    for message in (m for top in fresh.message_type for m in (top, *top.nested_type)):
        for field in message.field:
            field.ClearField("json_name")  # which generated code leaves out
    assert fresh == descriptor_pb2.FileDescriptorProto.FromString(pb.DESCRIPTOR.serialized_pb)
