"""A policy gradient of your own, which also logs the mean return-to-go of each action.

Run this file, or: paceline train CartPole-v1 --algo examples/plain_policy_gradient.py:Plain
"""

import paceline


class Plain(paceline.Algorithm):
    critic = False
    whole_episodes = True

    def advantages(self, steps, options):
        returns = steps.returns_to_go(options.gamma)
        return returns - returns.mean(), returns

    def policy_loss(self, batch, options):
        return -(batch.log_probs * batch.advantages).mean()

    def metrics(self, steps, options):
        returns, actions = steps.returns_to_go(options.gamma), steps.actions[:, 0]
        return {f"ReturnToGo/{a:.0f}": returns[actions == a].mean() for a in sorted(set(actions))}


if __name__ == "__main__":
    run = paceline.train("CartPole-v1", algo=Plain(), steps=30_000)
    print({name: value for name, value in run.history[-1].items() if "ReturnToGo" in name})
    print(f"Mean return: {paceline.evaluate(run.policy, 'CartPole-v1', 20).mean_return}")
