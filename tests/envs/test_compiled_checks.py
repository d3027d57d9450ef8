"""What raises in plain Python and NumPy raises in a compiled environment, with the user's line."""

import math
import re
import runpy
import sys
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from compiled_toys import Corridor, Shelves
from gymnasium.spaces import MultiDiscrete
from hosts import program, run

from paceline import PacelineError

# Each line runs as the body of `step_state`. Values come from params, so nothing folds them away.
HEADER = """
import math
import numpy as np

def depth(n):
    if n == 0:
        return 0
    return 1 + depth(n - 1)

def apply(function, values, index):
    return function(values, index)

def step_state(s, p, action, rng):
    if p.three > 5:
        late = side = 1.0
    else:
        side = 2.0
"""
STATE = np.dtype(
    [
        ("x", "f8"),
        ("board", "f8", (2, 3)),
        ("row", "f8", 3),
        ("flags", "?", 2),
        ("count", "i8"),
        ("bytes", "i1", 3),
        ("level", "u1"),
        ("hash", "u8"),
    ]
)
PARAMS = {"three": 3, "half": 0.5, "nan": math.nan, "huge": 2**62, "table": np.array([0, 5])}

MISTAKES = {
    "s.board.flat[2 * p.three] = 1.0": IndexError,
    "s.x = s.board.T.flat[-7]": IndexError,
    "s.row[s.flags] = 1.0": IndexError,
    "s.x = np.delete(s.row, p.table).size": IndexError,
    "s.x = apply(lambda values, i: values[i], s.row, p.three)": IndexError,
    "s.row += p.table": ValueError,
    "np.negative(p.table, s.row)": ValueError,
    "s.level = -p.three": OverflowError,
    "s['level'] = -p['three']": OverflowError,
    "s.bytes[1] = 43 * p.three": OverflowError,
    "s.bytes = 43 * p.three": OverflowError,
    "s.bytes[:2] = 30 * p.table": OverflowError,
    "s.bytes.fill(43 * p.three)": OverflowError,
    "s.x = np.int16(p.huge)": OverflowError,
    "s.count = p.nan": ValueError,
    "s.x = int(p.nan)": ValueError,
    "s.x = round(p.half * math.inf)": OverflowError,
    "s.x = p.huge + p.huge": OverflowError,
    "s.x = p.huge * -p.three": OverflowError,
    "s.x = p.three**40": OverflowError,
    "s.x = p.three << 62": OverflowError,
    "s.x = 1 >> -p.three": ValueError,
    "s.x = 2**-p.three": ValueError,
    "s.x = (2 ** (p.table - 1))[0]": ValueError,
    "s.x = math.sqrt(-p.half)": ValueError,
    "s.x = math.log(p.three - 3)": ValueError,
    "s.x = math.exp(300 * p.three)": OverflowError,
    "s.x = (p.three + p.half) ** 999": OverflowError,
    "s.x = late": UnboundLocalError,
    "late += 1.0": UnboundLocalError,
    "s.x = rng.geometric(p=3 * p.half)": ValueError,
    "s.x = rng.uniform(p.three, p.half)": ValueError,
    "s.x = rng.integers(p.three - 3, size=1)[0]": ValueError,
}
RECURSIONS = ["s.x = depth(-p.three)", "s.x = depth(1500 * p.three)"]
NEAR_MISSES = [
    "s.board.flat[-p.three] = 1.0",
    "s.bytes[0], s.bytes[1], s.level, s.count = 124 + p.three, -128, 255.5, -p.half",
    "s['row'] = p.half; s['x'] = s['row'][1] + side",
    "s.count = (-2) ** (60 + p.three)",
    "s.count = p.huge - 1 + p.huge",
    "s.count = (p.huge >> 30 * p.three) + (-p.three >> 64) + (-1 << 60 + p.three) // 2",
    "s.x = math.exp(-math.inf * p.half) + math.isnan(math.sqrt(p.nan))",
    "s.hash = np.uint64(p.huge) * np.uint64(7) + np.uint64(9); s.level = np.uint8(s.hash)",
    "s.x = rng.geometric(1.0) + rng.normal(scale=0) + rng.uniform(p.half, p.half)",
]


def compiled_env(path, lines):
    """Its param `line` chooses one of the lines, so that one compilation serves them all."""
    branches = [f"    if p.line == {n}:\n        {line}\n" for n, line in enumerate(lines)]
    path.write_text(f"{HEADER}{''.join(branches)}    return 0.0, False\n")
    step_state = runpy.run_path(str(path))["step_state"]
    members = {"state": STATE, "params": PARAMS | {"line": 0}, "step_state": step_state}
    env = type("Lines", (Corridor,), members)()
    env.reset(seed=0)
    return env


@pytest.fixture(scope="module")
def run_line(tmp_path_factory):
    lines = [*MISTAKES, *RECURSIONS, *NEAR_MISSES]
    env = compiled_env(tmp_path_factory.mktemp("lines") / "lines.py", lines)

    def step(line):
        env.current_state[()] = np.zeros((), STATE)
        env.set_params(line=lines.index(line))
        env.step(0)
        return env

    return step


@pytest.mark.parametrize(("line", "error"), MISTAKES.items())
def test_a_mistake_raises_with_its_line(run_line, line, error):
    with pytest.raises(PacelineError, match=f"raised {error.__name__}") as raised:
        run_line(line)
    assert str(raised.value).endswith(line)


@pytest.mark.filterwarnings("ignore:overflow encountered")
@pytest.mark.parametrize("line", NEAR_MISSES)
def test_what_is_only_just_right_gives_what_plain_python_does(run_line, line):
    env, plain = run_line(line), np.zeros(1, STATE).view(np.recarray)[0]
    type(env).step_state(plain, SimpleNamespace(**env.params), 0, np.random.default_rng(0))
    for name in STATE.names:
        np.testing.assert_array_equal(env.current_state[name], plain[name])


def test_endless_recursion_raises_and_leaves_room_for_a_deep_one(run_line):
    with pytest.raises(PacelineError, match=r"RecursionError.*\n.*in depth\n.*depth\(n - 1\)"):
        run_line(RECURSIONS[0])
    assert run_line(RECURSIONS[1]).current_state["x"] == 4500


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("p.table.flat[0] = 1", "cannot change params"),
        ("np.ascontiguousarray(p.table)[0] = 1", "readonly array"),
        ("tally = [0, 0]; tally[0] += p.half", "cut off a fraction"),
    ],
)
def test_a_store_that_could_only_go_wrong_is_refused(line, words):
    with pytest.raises(PacelineError, match=f"(?s){re.escape(line)}.*{words}"):
        compiled_env(Path("line.py"), [line])


def corridor_with(**functions):
    return type("Variant", (Corridor,), {n: staticmethod(f) for n, f in functions.items()})()


def scales_a_copy(s, p, obs):
    obs[0] = s.x
    obs = obs / 2


def masks_a_copy(s, p, legal):
    legal = legal.copy()
    legal[0] = False


@pytest.mark.parametrize("functions", [{"observe": scales_a_copy}, {"mask": masks_a_copy}])
def test_rebinding_the_array_to_fill_in_is_an_error(functions):
    with pytest.raises(PacelineError, match=r"must fill in the array.*\n.*\n +(obs|legal) = "):
        corridor_with(**functions).reset(seed=0)


def adds_in_place(s, p, obs):
    obs += 2.0


def fills_a_view(s, p, obs):
    obs = obs[::-1]
    obs[0] = 2.0


@pytest.mark.parametrize("observe", [adds_in_place, fills_a_view])
def test_the_array_may_be_filled_in_place_or_through_a_view(observe):
    assert corridor_with(observe=observe).reset(seed=0)[0] == [2.0]


@pytest.mark.parametrize(
    "step_state",
    [lambda s, p, action, rng: (s.x > 3, 0.25), lambda s, p, action, rng: (s.x > 3, -1)],
)
def test_an_ending_before_the_reward_is_refused(step_state):
    with pytest.raises(PacelineError, match=r"must return \(reward, terminated\)"):
        corridor_with(step_state=step_state).reset(seed=0)


@pytest.mark.parametrize("action", [[1.5, 0], [math.nan, 0], [1e30, 0]])
def test_an_action_that_is_no_whole_number_is_not_made_into_one(action):
    env = corridor_with(step_state=lambda s, p, action, rng: (action[0], False))
    env.action_space = MultiDiscrete([3, 3])
    env.reset(seed=0)
    with pytest.raises(PacelineError, match="does not fit"):
        env.step(action)


def test_copies_share_an_array_param_and_none_can_change_anothers():
    given = np.arange(500_000, dtype=np.float32)  # each copy converts it to the default's type
    tracemalloc.start()
    try:
        envs = [Shelves(max=given) for _ in range(10)]
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held < 3 * given.nbytes
    given[1] = -1
    envs[0].set_params(max=given)
    assert [env.params["max"][1] for env in envs[:2]] == [-1, 1]
    with pytest.raises(ValueError, match="read-only"):
        envs[1].params["max"][0] = 7


ENDLESS = """
import signal, threading, time
import numpy as np
from compiled_toys import Corridor

class Endless(Corridor):
    state = np.dtype([("x", "i8"), ("turns", "i8")])
    params = {"in_reset": False}

    @staticmethod
    def reset_state(s, p, rng):
        while p.in_reset and rng.random() < 1:
            s.turns += 1

    @staticmethod
    def step_state(s, p, action, rng):
        for _ in range(2**62):
            s.turns += rng.integers(1, 3)
        return 0.0, False

def make(**params):
    made.append(Endless(**params))
    return made[-1]

def press_until(stopped):
    while not any(env._record is not None and env.current_state["turns"] for env in made):
        time.sleep(0.01)
    for _ in range(2):
        os.kill(os.getpid(), signal.SIGINT)
        if stopped.wait(1):
            break

signal.signal(signal.SIGINT, signal.default_int_handler)
small = {"num_envs": 4, "quiet": True}
for way in (
    lambda: make(in_reset=True).reset(),
    lambda: paceline.evaluate(lambda obs: 0, make),
    lambda: paceline.train(make, env_kwargs={"in_reset": True}, **small),
    lambda: paceline.train(make, algo="reinforce", **small),
    lambda: paceline.train(make, threads=2, **small),
):
    made, stopped = [], threading.Event()
    (presser := threading.Thread(target=press_until, args=[stopped], daemon=True)).start()
    try:
        way()
    except KeyboardInterrupt as interrupt:
        stopped.set()
        presser.join()
        print("in reset_state" in str(vars(interrupt)), threading.active_count())
"""


@pytest.mark.skipif(sys.platform == "win32", reason="os.kill ends the process there")
def test_ctrl_c_stops_an_endless_loop_however_it_is_run_and_leaves_no_thread():
    lines = run(program(ENDLESS)).stdout.splitlines()
    assert [line.split()[1] for line in lines] == ["1"] * 5  # the threads that are left
    assert lines[0].startswith("True")  # it names the loop
