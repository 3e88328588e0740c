"""How a policy adapts: what meta-training attaches to it, in memory and in its file."""

import dataclasses
from typing import NamedTuple, Self

import numpy as np

from surefoot.meta.config import MetaConfig
from surefoot.meta.weights import Vector
from surefoot.ppo.agent import Agent
from surefoot.ppo.policy import Policy
from surefoot.runs.checkpoint import Checkpoint

_SETTINGS = """horizon inner_steps inner_loss inner_learning_rate inner_max_gradient_norm
inner_entropy_weight anil max_kl baseline value_weight gamma gae_lambda finite_horizon min_log_std
initial_log_std""".split()  # noqa: SIM905


class Rule(NamedTuple):
    config: MetaConfig
    rates: Vector | None
    """Meta-SGD's learned rates."""
    step_kl: list[float]
    """For each trained update still to come, how far it moved the policy in training."""

    @classmethod
    def of(cls, policy: Policy) -> Self:
        """The policy's own rule; or, for one that was not meta-trained, the default."""
        arrays, notes = policy.attached
        if "adaptation" in notes:
            saved = notes["adaptation"]
            return cls(MetaConfig(**saved["config"]), arrays.get("rates"), saved["step_kl"])
        lowest = float(np.min(policy.agent.log_std, initial=MetaConfig.min_log_std))
        return cls(MetaConfig(min_log_std=max(lowest, -20)), None, [])

    def attach(self, agent: Agent, others: Checkpoint | None = None) -> Policy:
        """A policy that carries this rule, beside whatever else `others` holds."""
        arrays, notes = others or ({}, {})
        settings = dataclasses.asdict(self.config)
        saved = {"config": {name: settings[name] for name in _SETTINGS}, "step_kl": self.step_kl}
        arrays = {name: array for name, array in arrays.items() if name != "rates"}
        arrays |= {} if self.rates is None else {"rates": np.asarray(self.rates)}
        return Policy(agent, Checkpoint(arrays, notes | {"adaptation": saved}))
