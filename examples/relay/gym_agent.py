"""Plays a Gymnasium environment for a server, until the server has learned enough.

paceline serve --spaces-from CartPole-v1 --steps 200000
python gym_agent.py CartPole-v1 127.0.0.1:50051
"""

import argparse
import time

import gymnasium

import paceline


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("env")
    parser.add_argument("address")
    parser.add_argument("--seed", type=int)
    parser.add_argument("--rate", type=float, help="most steps a second, as of a real machine")
    args = parser.parse_args()

    env = gymnasium.make(args.env)
    env.reset(seed=args.seed)
    steps = 0
    with paceline.Agent(args.address, seed=args.seed, timeout=60) as agent:
        began = time.monotonic()
        while not agent.status.finished:
            episode = agent.episode()
            obs, _ = env.reset()
            terminated = truncated = False
            while not (terminated or truncated):
                obs, reward, terminated, truncated, _ = env.step(episode.act(obs))
                episode.reward(reward)
                if args.rate:
                    time.sleep(
                        max(0, began + (steps + episode.steps) / args.rate - time.monotonic())
                    )
            if terminated:
                episode.end()
            else:
                episode.truncate(obs)
            steps += episode.steps
    print(f"Played {steps} steps, up to policy version {agent.policy_version}")


if __name__ == "__main__":
    main()
