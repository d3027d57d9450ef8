"""A network of your own: a shared residual encoder under two linear heads.

Run this file, or: paceline train CartPole-v1 --model examples/own_model.py:Residual
"""

from torch import nn

import paceline

WIDTH = 64


class Encoder(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.embed = nn.Linear(features, WIDTH)
        self.block = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU())

    def forward(self, features, images):
        hidden = self.embed(features)
        return hidden + self.block(hidden)


class Residual(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.encoder = Encoder(shape.features)
        self.actor = nn.Linear(WIDTH, shape.outputs)
        self.critic = nn.Linear(WIDTH + shape.state, 1)


if __name__ == "__main__":
    run = paceline.train("CartPole-v1", model=Residual, steps=20_000)
    # A policy file never decides what is imported, so loading names the model again.
    policy = paceline.load(run.path, model=Residual)
    print(f"Mean return: {paceline.evaluate(policy, 'CartPole-v1', 20).mean_return}")
