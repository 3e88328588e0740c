"""How a policy adapts: what meta-training attaches to it, in memory and in its file."""

import dataclasses
from typing import NamedTuple, Self

import numpy as np

from surefoot.meta.config import MetaConfig
from surefoot.meta.params import Vector
from surefoot.ppo.agent import Agent
from surefoot.ppo.policy import Policy
from surefoot.runs.checkpoint import Checkpoint

_SAVED_SETTINGS = (
    *("inner_steps", "inner_loss", "inner_learning_rate", "inner_max_gradient_norm"),
    *("inner_entropy_weight", "anil", "max_kl", "min_log_std", "initial_log_std"),
    *("horizon", "baseline", "value_weight", "gamma", "gae_lambda", "finite_horizon"),
)


class InnerLoop(NamedTuple):
    config: MetaConfig
    rates: Vector | None
    """Meta-SGD's learned rates."""
    step_kl: list[float]
    """For each trained update still to come, how far it moved the policy in training."""

    @classmethod
    def of(cls, policy: Policy) -> Self:
        """The policy's own inner loop; or, for one that was not meta-trained, the default."""
        arrays, metadata = policy.attached
        if "adaptation" in metadata:
            saved = metadata["adaptation"]
            return cls(MetaConfig(**saved["config"]), arrays.get("rates"), saved["step_kl"])
        lowest = float(np.min(policy.agent.log_std, initial=MetaConfig.min_log_std))
        return cls(MetaConfig(min_log_std=max(lowest, -20)), None, [])

    def attach(self, agent: Agent, others: Checkpoint | None = None) -> Policy:
        """A policy that carries this inner loop, beside whatever else `others` holds."""
        arrays, metadata = others or ({}, {})
        settings = dataclasses.asdict(self.config)
        saved = {
            "config": {name: settings[name] for name in _SAVED_SETTINGS},
            "step_kl": self.step_kl,
        }
        arrays = {name: array for name, array in arrays.items() if name != "rates"}
        if self.rates is not None:
            arrays["rates"] = np.asarray(self.rates)
        return Policy(agent, Checkpoint(arrays, metadata | {"adaptation": saved}))
