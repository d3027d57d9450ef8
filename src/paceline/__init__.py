"""Fast actor-learner reinforcement learning."""

from paceline.acting.agent import Agent
from paceline.acting.evaluation import Evaluation, evaluate
from paceline.acting.policy import Policy
from paceline.api import Run, load, resume, train
from paceline.errors import PacelineError
from paceline.learning.algorithms import Algorithm
from paceline.server import Server

__all__ = [
    "Agent",
    "Algorithm",
    "Evaluation",
    "PacelineError",
    "Policy",
    "Run",
    "Server",
    "evaluate",
    "load",
    "resume",
    "train",
]
