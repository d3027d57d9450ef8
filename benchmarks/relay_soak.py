"""Keeps 200 agents, each with its own connection, playing for a server, and watches its memory.

It needs Paceline, its relay extra and psutil. A Markdown report goes to stdout.
"""

import argparse
import time
from contextlib import ExitStack

import gymnasium
import paceline
import psutil

import machine
from relay_server import serving
from tables import markdown_table

READINGS = 10


class Player:
    def __init__(self, agent: paceline.Agent, seed: int) -> None:
        self.agent, self._env = agent, gymnasium.make("CartPole-v1")
        self._episode, (self._obs, _) = agent.episode(), self._env.reset(seed=seed)

    def step(self) -> None:
        episode = self._episode
        self._obs, reward, terminated, truncated, _ = self._env.step(episode.act(self._obs))
        episode.reward(reward)
        if terminated:
            episode.end()
        elif truncated:
            episode.truncate(self._obs)
        if terminated or truncated:
            self._episode, (self._obs, _) = self.agent.episode(), self._env.reset()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", type=int, default=200)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--rate", type=float, default=5, help="each agent's steps a second")
    args = parser.parse_args()

    rows = []
    with serving() as server, ExitStack() as agents:
        players = [
            Player(agents.enter_context(paceline.Agent(server.address, seed=n)), n)
            for n in range(args.agents)
        ]
        processes = (psutil.Process(server.process.pid), psutil.Process())
        began, ticks = time.monotonic(), 0
        for reading in range(1, READINGS + 1):
            while time.monotonic() < began + args.seconds * reading / READINGS:
                for player in players:
                    player.step()
                ticks += 1
                time.sleep(max(0, began + ticks / args.rate - time.monotonic()))
            figures = server.metrics()
            names = ("agents", "steps_learned_total", "steps_dropped_total", "policy_lag")
            numbers = [time.monotonic() - began, *(figures[f"paceline_{name}"] for name in names)]
            memory = [f"{process.memory_info().rss / 2**20:.1f}" for process in processes]
            rows.append([*(f"{number:,.0f}" for number in numbers), *memory])
        cores = sum(processes[0].cpu_times()[:2]) / (time.monotonic() - began)
    header = ["Seconds", "Agents", "Steps learned", "Dropped", "Lag", "Server, MiB", "Agents, MiB"]
    print(f"{machine.describe()}\n\n{markdown_table(header, rows)}")
    print(f"\nThe server used {cores:.2f} cores.")


if __name__ == "__main__":
    main()
