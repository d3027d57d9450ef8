"""An exported header, compiled and called, does what Python does."""

import ctypes
import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from toys import train

import paceline
from paceline.acting.c.packing import HEAD, pack
from paceline.acting.sampler import Sampler
from paceline.cli import main
from paceline.data.spaces.columns import Categories, Columns
from paceline.data.steps import ONE_ROW, StepTable
from paceline.engines import make_network
from paceline.errors import OptionError

sys.path.append(str(Path(__file__).parents[2]))

from benchmarks.common.c_policies import (
    KINDS,
    RUNTIME,
    SOURCES,
    STRICT,
    Exported,
    Kind,
    RefusedError,
    as_policy,
    build,
    compare,
    flatten,
    random_policy,
    situations,
)

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
GCC = ("gcc", "-std=c99")
BAD_OBSERVATION, NO_LEGAL_ACTION, _, _, NOT_A_POLICY, OTHER_FORMAT, DAMAGED = range(1, 8)
MISALIGNED, OTHER_SIZES = 8, 9


def small(name, seed=0):
    kind = KINDS[name]
    return random_policy(kind._replace(options={"hidden": (6, 5)} | kind.options), seed)


def export(state, *flags):
    return Exported(state, Path("built"), (*GCC, *flags))


def refusal(function, *arguments):
    with pytest.raises(RefusedError) as caught:
        function(*arguments)
    return caught.value.args[0]


def load(exported, content, sizes=None, shift=0):
    """The code, the policy's address, and the array that holds its bytes."""
    held, policy = np.frombuffer(bytes(shift) + content, np.uint8).copy(), ctypes.c_void_p()
    place, size = ctypes.c_void_p(held.ctypes.data + shift), ctypes.c_size_t(len(content))
    expected = sizes and (ctypes.c_uint32 * 5)(*sizes)
    return exported.library.load(ctypes.byref(policy), place, size, expected), policy, held


@pytest.mark.parametrize("name", KINDS)
def test_each_kind_acts_and_samples_as_python_and_the_vectors_say(name):
    state = small(name)
    exported = export(state)
    differing, *errors = compare(state, exported, 60)
    assert not differing
    assert max(errors) < 1e-5

    cases = json.loads(Path("built/policy.vectors.json").read_text())["cases"]
    assert any(case["sampled_action"] != case["action"] for case in cases)
    for case in cases:
        step, memory = (case["observation"], case["mask"]), case.get("memory", [])
        exported.memory[:] = memory
        if "probabilities" in case:
            assert np.allclose(exported.probabilities(*step), case["probabilities"], atol=1e-5)
        assert np.allclose(exported.act(*step), case["action"], atol=1e-5)
        assert np.allclose(exported.memory, case.get("next_memory", []), atol=1e-5)
        exported.memory[:] = memory
        action, log_probability = exported.sample(*step, np.array([case["random"]], np.uint64))
        assert np.allclose(action, case["sampled_action"], atol=1e-5)
        assert log_probability == pytest.approx(case["log_probability"], abs=1e-4)

    exported.library.model.restype = ctypes.c_void_p
    content = pack(state.spec, state.weights).to_bytes()
    assert ctypes.string_at(exported.library.model(), len(content)) == content
    assert load(exported, content)[0] == 0


def test_loaded_bytes_replace_the_policy_and_their_noise_persists_as_in_python():
    exported, state = export(small("ppo, nested spaces")), small("ppo, nested spaces", seed=1)
    spec, ((observation, _),) = state.spec, situations(state, 1)
    _, policy, _held = load(exported, pack(spec, state.weights, noise_exponent=1).to_bytes())
    sampler, step = Sampler(spec, make_network(spec, "fused"), state.weights, 1), StepTable(spec, 1)
    step.write(0, observation)
    flat, (ours, theirs) = flatten(spec.observations.space, observation), np.full((2, 1), 5, "u8")
    action, sample = np.zeros((2, spec.actions.width), np.float32)
    for _ in range(40):
        sampler.sample(step, ONE_ROW, theirs, False)
        exported.call("sample_loaded", flat, None, policy, ours, action, sample, None)
        expected = flatten(spec.actions.space, spec.actions.decode_row(step.actions, 0))
        assert np.allclose(action, expected, atol=1e-5)
        assert np.allclose(np.sort(sample), np.sort(step.actions[0]), atol=1e-5)
    assert ours == theirs


def test_bad_steps_and_bad_bytes_are_refused_even_under_fast_math():
    state = small("lstm")
    exported, ((observation, _),) = export(state, "-ffinite-math-only"), situations(state, 1)
    flat = flatten(state.spec.observations.space, observation)
    exported.act(flat)
    memory = exported.memory.copy()
    for place, value in ((0, np.nan), (1, -np.inf), (2, 2), (2, 0.5), (3, 0)):
        changed = np.where(np.arange(len(flat)) == place, value, flat)
        assert refusal(exported.act, changed) == BAD_OBSERVATION
    assert refusal(exported.act, flat, [1] * 10 + [0, 0]) == NO_LEGAL_ACTION
    assert (exported.memory == memory).all()
    exported.memory[3] = np.nan
    assert refusal(exported.act, flat) == BAD_OBSERVATION

    content, sizes = pack(state.spec, state.weights).to_bytes(), [12, 10, 12, 12, 0]
    assert load(exported, content, sizes)[0] == 0
    for code, arguments in (
        (NOT_A_POLICY, [b'{"detail": "no"}']),
        (OTHER_FORMAT, [content[:4] + b"\2" + content[5:]]),
        (DAMAGED, [content[:-4]]),
        (DAMAGED, [content[:-2] + bytes([content[-2] ^ 1]) + content[-1:]]),
        (MISALIGNED, [content, None, 4]),
        (OTHER_SIZES, [content, [11, *sizes[1:]]]),
    ):
        result, policy, _ = load(exported, *arguments)
        assert (result, policy.value) == (code, None)


def test_rows_that_tie_or_are_forbidden_and_an_unknown_category():
    space = Dict(shop=Categories(["a", "b"]), candidates=Box(-3, 3, (3, 2)))
    state = random_policy(Kind(space, Discrete(3), options={"model": "candidates", "hidden": (4,)}))
    exported, policy = export(state), as_policy(state)
    tied = np.float32([[500, 900], [700, 600], [800, 950]])  # all are clipped to the same row
    for order in ([0, 1, 2], [1, 2, 0], [2, 0, 1]):
        chosen = policy.act({"shop": "b", "candidates": tied[order]})
        assert exported.act([1, *tied[order].ravel()]) == chosen
        assert order[chosen] == 1  # the largest 0.84 x - 0.76 y
    rows = np.float32([[1, 2], [np.nan, np.inf], [0, -1]])
    with pytest.warns(UserWarning, match="average"):
        expected = policy.probabilities({"shop": "new", "candidates": rows}, [1, 0, 1])
    assert np.allclose(exported.probabilities([-1, *rows.ravel()], [1, 0, 1]), expected, atol=1e-6)
    assert refusal(exported.act, [0, *rows.ravel()]) == BAD_OBSERVATION
    assert refusal(exported.act, [0]) == NO_LEGAL_ACTION


def test_no_damage_to_the_tables_makes_the_runtime_leave_its_arrays():
    checks = "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"
    build(*GCC, *checks, "-DREPLAY", "-I", RUNTIME, SOURCES / "fuzz.c", "-o", "fuzz", "-lm")
    random, inputs = np.random.default_rng(0), []
    for name in KINDS.keys() - {"ppo, layer norm"}:
        packed = pack((state := small(name)).spec, state.weights)
        words = np.frombuffer(packed.to_bytes(), "<u4")
        for place in range(4, len(words) - len(packed.numbers)):
            values = (0, 2**32 - 1, 2**31, int(words[place]) + 1, random.integers(8))
            inputs += [np.where(np.arange(len(words)) == place, v % 2**32, words) for v in values]
        inputs += [words[:length] for length in (0, 1, HEAD.itemsize // 4, -1)]
    stream = b"".join(np.r_[4 * len(words), words].astype("<u4").tobytes() for words in inputs)
    done = subprocess.run(["./fuzz"], input=stream, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode()
    accepted, acted = map(int, done.stdout.split())
    assert len(inputs) / 10 < accepted < min(acted, 0.8 * len(inputs))


def test_two_headers_in_one_file_and_one_header_in_two_files_of_c_and_cpp():
    run = train("CartPole-v1", hidden=8)
    assert main(["export", str(run.path), "--format", "c", "--out", "cart-pole.h"]) == 0
    hostile = ["*/ #error a", "/* ??/", "two\nlines \\", "é"]
    space = Dict([("*/", Columns(hostile, Box(0, 1, (4,)))), ("x", Categories(hostile))])
    odd = as_policy(random_policy(Kind(space, Categories(hostile), options={"hidden": (4,)})))
    odd.export_c("2nd.h")
    Path("other.cpp").write_text(
        '#include "cart-pole.h"\n'
        'extern "C" int other(const float *x, float *a) { return cart_pole_act(x, 0, a); }\n'
    )
    Path("main.c").write_text(
        '#include <stdio.h>\n#include "cart-pole.h"\n#include "2nd.h"\n#include "paceline.h"\n'
        "int other(const float *, float *);\n"
        "int main(void) {\n"
        "    float x[] = {0.5f, 1, 0, 1, 2}, a[3];\n"
        "    if (cart_pole_act(x, NULL, a) || other(x, a + 1) || policy_2nd_act(x, NULL, a + 2))\n"
        "        return 1;\n"
        '    return printf("%g %g %g", a[0], a[1], a[2]) < 0;\n'
        "}\n"
    )
    assert main(["header"]) == 0
    build("g++", "-std=c++11", *STRICT, "-c", "other.cpp")
    build(*GCC, *STRICT, "main.c", "other.o", "-o", "main", "-lm")
    x = np.float32([0.5, 1, 0, 1])
    expected = [*[run.policy.act(x)] * 2, hostile.index(odd.act({"*/": x, "x": hostile[2]}))]
    assert list(map(int, subprocess.check_output("./main").split())) == expected

    assert main(["export", str(run.path), "--out", "policy.bin"]) == 0
    assert Path("policy.bin").read_bytes().startswith(b"PACL")
    with pytest.raises(OptionError, match="another name"):
        odd.export_c("paceline.h")


def test_what_c_cannot_run_is_refused_with_the_name_of_onnx(capsys):
    state = small("ppo, choices")
    own = replace(state, spec=replace(state.spec, model="own"))
    description = own.describe()
    del description["blueprint"]["layers"], description["blueprint"]["distribution_parameters"]
    tree = {"policies": {"agent": description}, "max_episode_steps": None}
    paceline.data.storage.write_tree(Path("own.safetensors"), "policy", tree)
    assert main(["export", "own.safetensors", "--format", "c"]) == 1
    assert "ONNX" in capsys.readouterr().err
    with pytest.raises(OptionError, match=r"every value.*ONNX"):
        as_policy(random_policy(Kind(Box(0, 1), Discrete(2, start=2**24)))).export_c("policy.h")
    assert not list(Path().glob("*.h"))
