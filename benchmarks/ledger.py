"""Whether decisions by id survive kills, show the true click rate, and are cheap to join."""

import http.client
import itertools
import json
import logging
import random
import socket
import subprocess
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import numpy as np
import paceline
import pyarrow.parquet as pq
from gymnasium import spaces
from paceline.data.decisions import Decision, Reward, Side
from paceline.relay.client.connection import Connection
from paceline.wire import relay_pb2 as pb

from benchmarks.common import flags
from benchmarks.common.machine import memory_gauge
from benchmarks.common.processes import PACELINE, calling, running
from benchmarks.common.tables import print_table

FLAGS = [
    flags.some_of("--parts", ("kills", "clicks", "cost", "finding")),
    flags.flag("--seeds", "of kills and clicks", nargs="+", type=int, default=[0, 1, 2]),
    flags.number("--decisions", 1_000_000, "for cost and finding"),
]
CLICK_RATE, KILLS = 0.1, 3
OBSERVATIONS, ACTIONS = spaces.Box(-9, 9, (4,)), spaces.Discrete(3)
WIDE = spaces.Box(-9, 9, (45,))
BY_RULE = (Side.RULE, -1, 1.0, (0, 0, 0, 1), (0, 0, 0, 1), (0, 0, 0, -1))
QUIET_BANDIT = {"algo": "bandit", "default_reward": 0, "address": "127.0.0.1:0", "quiet": True}

Rows = Iterator[dict[str, object]]


def main(parts: list[str], seeds: list[int], decisions: int) -> None:
    compile_kernels()
    for part in parts:
        measure = globals()[part]
        rows = list(measure(seeds if part in ("kills", "clicks") else decisions))
        print(f"{measure.__doc__}\n")
        print_table(list(rows[0]), [[str(cell) for cell in row.values()] for row in rows])


def compile_kernels() -> None:
    with (
        paceline.Server(OBSERVATIONS, ACTIONS, steps=1000, **QUIET_BANDIT) as server,
        paceline.Agent(server.address) as agent,
    ):
        for id_ in map(str, range(1000)):
            agent.decide(id_, OBSERVATIONS.sample())
            agent.reward(id_, 1)
        server.wait()


def status_at(address: str) -> pb.PolicyStatus:
    connection = Connection(address, None, False)
    return connection.call_and_close("Status", pb.StatusRequest(), pb.StatusReply).policies[0]


def is_clicked(id_: str) -> bool:
    return random.Random(id_).random() < CLICK_RATE


def work(address: str, name: str) -> None:
    """Decide and report clicks until the file `stop` appears. Keep a log of what is confirmed."""
    logging.getLogger("paceline.agent").setLevel(logging.ERROR)  # the server is killed on purpose
    with paceline.Agent(address, timeout=120) as agent, open(f"{name}.log", "w", 1) as log:
        made = 0
        while not (stopping := Path("stop").exists()) or agent.status.buffered:
            for _ in range(0 if stopping else 10):
                agent.decide(id_ := f"{name}/{made}", np.zeros(4, np.float32))
                if is_clicked(id_):
                    agent.reward(id_, 1)
                made += 1
            time.sleep(0.02)
            status = agent.status
            log.write(json.dumps([status.sent, status.rewards_sent]) + "\n")
        log.write(json.dumps([made, made]) + "\n")


def work_by_http(address: str, name: str) -> None:
    """As `work`, but the server decides. A request is sent again until it is answered."""

    def post(route: str, **body: object) -> None:
        while True:
            connection = http.client.HTTPConnection(address)
            with suppress(OSError, http.client.HTTPException), closing(connection):
                headers = {"Content-Type": "application/json"}
                connection.request("POST", f"/v1/{route}", json.dumps(body), headers)
                reply = connection.getresponse()
                assert reply.status < 300, (reply.status, reply.read())
                return
            time.sleep(0.02)

    with open(f"{name}.log", "w", 1) as log:
        for made in itertools.takewhile(lambda _: not Path("stop").exists(), itertools.count(1)):
            post("decide", id=(id_ := f"{name}/{made - 1}"), observation=[0] * 4)
            time.sleep(0.01)
            if is_clicked(id_):
                post("reward", id=id_, reward=1)
            log.write(json.dumps([made, made]) + "\n")


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def confirmed_by(name: str) -> tuple[list[str], list[str]]:
    """The ids of the decisions, and of the clicks, that the server has confirmed to a worker."""
    log = Path(f"{name}.log")
    lines = log.read_text().splitlines() if log.exists() else []
    decisions, clicks = json.loads(lines[-1]) if lines else (0, 0)
    ids = [f"{name}/{number}" for number in range(decisions)]
    return ids, list(filter(is_clicked, ids))[:clicks]


def kills(seeds: list[int]) -> Rows:
    """Two agents and an HTTP client report only clicks, with a wait of 1 s. Three times, the server
    and one agent are killed at random moments. The server stays down for longer than the wait."""
    for seed in seeds:
        out = Path(f"kills-{seed}")
        names, counts = serve_through_kills(out, seed)
        confirmed = [confirmed_by(name) for name in names]
        decisions, clicks = (list(itertools.chain(*ids)) for ids in zip(*confirmed, strict=True))
        table = pq.read_table(out / "episodes", columns=["id", "reward"]).to_pydict()
        times, rewards = Counter(table["id"]), dict(zip(*table.values(), strict=True))
        yield {
            "Seed": seed,
            "Confirmed decisions": len(decisions),
            "Missing": sum(id_ not in times for id_ in decisions),
            "Recorded twice": sum(count > 1 for count in times.values()),
            "Confirmed clicks": len(clicks),
            "Lost": sum(rewards.get(id_) != 1 for id_ in clicks),
            "Counted as late": counts.late_rewards,
            "Invented": sum(reward != 0 and not is_clicked(id_) for id_, reward in rewards.items()),
        }


def serve_through_kills(out: Path, seed: int) -> tuple[list[str], pb.DecisionCounts]:
    """Returns the names of the workers, and the server's last counts."""
    rng, names, address, http_address = random.Random(seed), [], free_address(), free_address()
    serve = "serve --obs-dim 4 --act-dim 3 --algo bandit --default-reward 0 --reward-wait 1 --quiet"
    serve += f" --address {address} --http-address {http_address} --out {out} --seed {seed}"
    with ExitStack() as stack:

        def start_worker(function: str, target: str) -> subprocess.Popen[str]:
            names.append(f"worker-{seed}-{len(names)}")
            return stack.enter_context(running(*calling(f"ledger:{function}", target, names[-1])))

        survivors = [start_worker("work", address), start_worker("work_by_http", http_address)]
        for _ in range(KILLS):
            server = stack.enter_context(running(*PACELINE, *serve.split()))
            worker = start_worker("work", address)
            while not confirmed_by(names[-1])[0]:
                time.sleep(0.1)
            for process in rng.sample([server, worker], 2):
                time.sleep(rng.uniform(1, 3))
                process.kill()
            time.sleep(2)
        server = stack.enter_context(running(*PACELINE, *serve.split()))
        Path("stop").touch()
        for survivor in survivors:
            survivor.wait()
        Path("stop").unlink()
        while (counts := status_at(address).decisions).waiting:
            time.sleep(0.2)
        server.terminate()
        server.wait()
    return names, counts


def clicks(seeds: list[int]) -> Rows:
    """Two agents make 20,000 decisions, 1,000 a second, and a third reports only the clicks, a
    tenth of them. The wait is 5 s. Rates are the lowest and highest, from the 1,000th decision."""
    for seed in seeds:
        rng, updates, shown, believed = np.random.default_rng(seed), [], [], []
        clicked, prompts = rng.random(20_000) < CLICK_RATE, rng.normal(size=(20_000, 4))
        options = {"reward_wait": 5, "seed": seed, "callback": updates.append, **QUIET_BANDIT}
        with ExitStack() as stack:
            server = stack.enter_context(paceline.Server(OBSERVATIONS, ACTIONS, **options))
            *workers, reporter = (
                stack.enter_context(paceline.Agent(server.address)) for _ in "abc"
            )
            began = time.monotonic()
            for number, prompt in enumerate(prompts):
                time.sleep(max(0, began + number / 1000 - time.monotonic()))
                workers[number % 2].decide(str(number), prompt)
                if clicked[number]:
                    reporter.reward(str(number), 1)
                if number % 250 == 0:
                    status = status_at(server.address)
                    shown += [s.reward.mean for s in status.sides if s.decisions >= 1000]
                    if status.learned >= 1000:
                        policy = paceline.load(server.path)
                        believed.append(np.mean([policy.value(p) for p in prompts[:20]]))
            while status_at(server.address).decisions.waiting:
                time.sleep(0.1)
        steps = np.array([row["TotalEnvInteracts"] for row in updates])
        learned = np.cumsum([row["RewardPerStep"] for row in updates] * np.diff(steps, prepend=0))
        table = pq.read_table(server.path / "episodes", columns=["id", "reward"]).to_pydict()
        yield {
            "Seed": seed,
            "True so far": span((clicked.cumsum() / np.arange(1, 20_001))[1000:]),
            "Shown": span(shown),
            "Learned from so far": span((learned / steps)[steps >= 1000]),
            "The policy's estimate": span(believed),
            "Wrong in the recording": int(
                (clicked[np.array(table["id"], int)] != table["reward"]).sum()
            ),
        }


def span(values) -> str:
    return f"{min(values):.3f} to {max(values):.3f}" if len(values) else "none"


def cost(waiting: int) -> Rows:
    """The CPU time of storing decisions of 45 features under random ids, while ever more wait."""
    memory = memory_gauge()
    with paceline.Server(WIDE, ACTIONS, reward_wait=1e6, **QUIET_BANDIT) as server:
        policy = server._serving.policies["agent"]
        step, ledger = np.ones(1, policy.spec.step_type).tobytes(), policy.ledger

        def microseconds(count: int, batch: int) -> str:
            ids = [[uuid.uuid4().hex for _ in range(batch)] for _ in range(count // batch)]
            began = time.thread_time()
            for part in ids:
                ledger.add([Decision(id_, step, time.time(), *BY_RULE) for id_ in part], [])
            halfway = time.thread_time()
            for part in ids if batch < 1000 else ():
                ledger.add([], [Reward(id_, 1.0, {}, time.time()) for id_ in part])
            spent = (halfway - began, time.thread_time() - halfway)
            return " and ".join(f"{seconds / count * 1e6:.0f}" for seconds in spent)

        for target in (waiting // 100, waiting // 10, waiting):
            while ledger.counts().waiting < target:
                microseconds(1000, 1000)
            yield {
                "Waiting": f"{ledger.counts().waiting:,}",
                "µs a decision and a reward, singly": microseconds(3200, 1),
                "In batches of 32": microseconds(3200, 32),
                "Memory, MiB": f"{memory() / 2**20:.0f}",
                "Ledger, MiB": sum(f.stat().st_size for f in server.path.glob("ledger/*/*")) >> 20,
            }


def finding(count: int) -> Rows:
    """The time to find a decision by its id, once it is only in the recording."""
    rng = np.random.default_rng(0)
    options = QUIET_BANDIT | {"algo": "ppo", "reward_wait": 0.1, "checkpoint_every": 1}
    with paceline.Server(WIDE, ACTIONS, **options) as server:  # PPO leaves a rule's steps alone
        policy = server._serving.policies["agent"]
        steps, ledger = np.ones(1000, policy.spec.step_type), policy.ledger
        for first in range(0, count, len(steps)):
            steps["features"] = rng.normal(size=steps["features"].shape)
            numbered = enumerate(steps, first)
            ledger.add(
                [Decision(str(n), s.tobytes(), time.time(), *BY_RULE) for n, s in numbered], []
            )
        while ledger.file.read("SELECT key FROM decisions LIMIT 1"):
            time.sleep(0.2)
        seconds = []
        for id_ in map(str, rng.integers(count, size=50)):
            began = time.thread_time()
            assert ledger.find(id_).id == id_
            seconds.append(time.thread_time() - began)
        ((pages,),) = ledger.file.read("PRAGMA page_count")
        ((free,),) = ledger.file.read("PRAGMA freelist_count")
    yield {
        "Recorded": f"{count:,}",
        "Files": len(list(server.path.glob("episodes/*/*.parquet"))),
        "CPU ms, median": f"{np.median(seconds) * 1e3:.1f}",
        "Bytes of index a decision": f"{(pages - free) * 4096 / count:.0f}",
    }
