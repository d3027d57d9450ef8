"""An adapter for environments that hold many agents in Gymnasium's API, as rware and lbforaging do.

They take a tuple of actions, and give a tuple of observations and a list of rewards:

    paceline train examples/list_rewards.py:make --env-kwargs '{"name": "rware:rware-tiny-2ag-v2"}'
"""

import gymnasium
from pettingzoo import ParallelEnv


class ListRewards(ParallelEnv):
    def __init__(self, env):
        self.env, self.metadata, self.render_mode = env, env.metadata, env.render_mode
        self.possible_agents = [f"agent_{index}" for index in range(len(env.action_space))]

    def observation_space(self, agent):
        return self.env.observation_space[self.possible_agents.index(agent)]

    def action_space(self, agent):
        return self.env.action_space[self.possible_agents.index(agent)]

    def reset(self, seed=None, options=None):
        observations, info = self.env.reset(seed=seed, options=options)
        self.agents = list(self.possible_agents)
        return dict(zip(self.agents, observations, strict=True)), dict.fromkeys(self.agents, info)

    def step(self, actions):
        agents = self.agents
        observations, rewards, *shared = self.env.step(tuple(actions[agent] for agent in agents))
        terminated, truncated, _ = shared
        self.agents = [] if terminated or truncated else agents
        by_agent = (dict(zip(agents, values, strict=True)) for values in (observations, rewards))
        return *by_agent, *(dict.fromkeys(agents, value) for value in shared)

    def close(self):
        self.env.close()


def make(name, **kwargs):
    return ListRewards(gymnasium.make(name, disable_env_checker=True, **kwargs))
