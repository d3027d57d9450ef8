"""Choosing the actions of tapes, with one version of one policy."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from paceline.acting.agent.kernel import REFUSED, act_on_record
from paceline.acting.agent.tape import Tape
from paceline.acting.decider import Decider
from paceline.blueprint import Blueprint
from paceline.engines.base import Network
from paceline.engines.fused import FusedNetwork
from paceline.errors import require
from paceline.spaces import Inputs
from paceline.weights import Weights
from paceline.wire.fragments import inputs_of, step_type

Networks = Callable[[], Network]


def networks_for(blueprint: Blueprint, graph: bytes) -> Networks:
    """Makes a network for each new version, so that acting never sees half of one."""
    if blueprint.model == "mlp":
        return lambda: FusedNetwork(blueprint)
    require("onnxruntime", "onnx", "Acting with a model other than the built-in MLP")
    from paceline.engines.onnx.runtime import OnnxNetwork, open_session

    session = open_session(graph)
    return lambda: OnnxNetwork(session)


class Chooser:
    """Never changes, and serves any number of threads."""

    def __init__(self, blueprint: Blueprint, networks: Networks, weights: Weights) -> None:
        self.blueprint, self.version = blueprint, weights.version
        self.step = step_type(blueprint)
        self._decider = Decider(blueprint, networks())
        self._decider.load(weights)
        space = blueprint.actions.space
        self._first_choice = int(space.start) if isinstance(space, spaces.Discrete) else None
        self._kernel_arguments: tuple[Any, ...] = ()
        if isinstance(network := self._decider.network, FusedNetwork):
            fields: Any = self.step.fields
            names = ("versions", "features", "actions", "log_probs", "masks")
            self._kernel_arguments = (
                weights.version,
                tuple(fields[name][1] for name in names),
                np.stack(weights.scaling),
                network.net,
                network.log_std,
                blueprint.actions.branches,
            )

    def warm_up(self) -> None:
        """Load the kernels, so that no step has to wait for them."""
        records, random = np.zeros(1, self.step), np.zeros(1, np.uint64)
        records["masks"] = True
        self._decide(records, random, deterministic=False)
        self.blueprint.actions.decode_each(records["actions"])
        if self._kernel_arguments:
            table = records.view(np.uint8)[None]
            act_on_record(table, 0, False, random, False, *self._kernel_arguments)

    def act(self, tape: Tape, obs: Any, mask: Any, deterministic: bool) -> Any:
        masked, slot = tape.stage(obs, mask), tape.held
        if not self._kernel_arguments:
            tape.check_staged(masked)
            return self.act_on_staged([tape], [masked], deterministic)[0]
        action: Any = act_on_record(
            tape.table, slot, masked, tape.random, deterministic, *self._kernel_arguments
        )
        if action == REFUSED:
            tape.check_staged(masked)  # raises, with the reason
        if self._first_choice is None:
            action = self.blueprint.actions.decode_each(tape.records["actions"][slot, None])[0]
        else:
            action += self._first_choice
        tape.advance()
        return action

    def act_on_staged(
        self, tapes: Sequence[Tape], masked: Sequence[bool], deterministic: bool
    ) -> list[Any]:
        """One pass of the network, for steps that have been staged and checked."""
        table = np.array([tape.table[tape.held] for tape in tapes])
        random = np.concatenate([tape.random for tape in tapes])
        records = np.frombuffer(table, self.step)
        records["masks"][~np.array(masked)] = True
        memory = self._decide(records, random, deterministic).memory
        for row, tape in enumerate(tapes):
            tape.table[tape.held], tape.random[0] = table[row], random[row]
            if memory.size:
                tape.inputs.memory[tape.held + 1] = memory[row]
            tape.advance()
        return self.blueprint.actions.decode_each(records["actions"])

    def _decide(self, records: Any, random: Any, deterministic: bool) -> Inputs:
        """Fill in the records' actions. Returns their inputs, with the memory moved on."""
        inputs = Inputs._make(part.copy() for part in inputs_of(records))
        masks, acting = records["masks"].copy(), np.ones(len(records), bool)
        records["actions"], records["log_probs"] = self._decider.decide(
            inputs, masks, acting, random, deterministic=deterministic
        )
        records["versions"] = self.version
        return inputs
