"""Fast actor-learner reinforcement learning."""

from paceline.acting.policy import Policy
from paceline.algorithms.ppo import Algorithm
from paceline.api import resume, train
from paceline.envs.compiled.env import CompiledEnv
from paceline.errors import PacelineError
from paceline.evaluation.play import evaluate
from paceline.evaluation.result import Evaluation
from paceline.logs import Log, read_log
from paceline.offline.estimate import Estimate, estimate
from paceline.offline.imitation import imitate
from paceline.offline.improve import improve
from paceline.relay.client import Agent
from paceline.relay.server import Server
from paceline.runs.policies import load
from paceline.runs.report import Report, report
from paceline.training.run import Run
from paceline.training.trainer import Trainer
from paceline.tuning.api import tune
from paceline.tuning.result import Tuning

__all__ = [
    "Agent",
    "Algorithm",
    "CompiledEnv",
    "Estimate",
    "Evaluation",
    "Log",
    "PacelineError",
    "Policy",
    "Report",
    "Run",
    "Server",
    "Trainer",
    "Tuning",
    "estimate",
    "evaluate",
    "imitate",
    "improve",
    "load",
    "read_log",
    "report",
    "resume",
    "train",
    "tune",
]
