"""Surefoot improves things that can only be tried, not differentiated.

Names are imported on first use, so that the command line and the workers start without JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from surefoot.envs.registry import register_environments as _register_environments

if TYPE_CHECKING:
    from surefoot.api import load, report, resume
    from surefoot.base.errors import SurefootError
    from surefoot.blackbox.minimizing import minimize
    from surefoot.blackbox.neural.config import EGLConfig
    from surefoot.blackbox.optimizer import Optimizer
    from surefoot.blackbox.sampler import OptunaSampler as OptunaSampler
    from surefoot.envs.compiled import CompiledEnv, Outcome
    from surefoot.meta.adaptation import adapt
    from surefoot.meta.adapter import Adapter
    from surefoot.meta.config import MetaConfig
    from surefoot.meta.training import meta_train
    from surefoot.ppo.config import PPOConfig
    from surefoot.ppo.evaluation import evaluate
    from surefoot.ppo.exchange.export import export
    from surefoot.ppo.exchange.sb3 import import_sb3
    from surefoot.ppo.policy import Policy
    from surefoot.ppo.trainer import PPO
    from surefoot.ppo.training import train

__version__ = "0.1.0"

_HOMES = {
    "Adapter": "meta.adapter",
    "CompiledEnv": "envs.compiled",
    "EGLConfig": "blackbox.neural.config",
    "MetaConfig": "meta.config",
    "Optimizer": "blackbox.optimizer",
    "OptunaSampler": "blackbox.sampler",  # Not in __all__, as importing it needs an extra.
    "Outcome": "envs.compiled",
    "PPO": "ppo.trainer",
    "PPOConfig": "ppo.config",
    "Policy": "ppo.policy",
    "SurefootError": "base.errors",
    "adapt": "meta.adaptation",
    "evaluate": "ppo.evaluation",
    "export": "ppo.exchange.export",
    "import_sb3": "ppo.exchange.sb3",
    "load": "api",
    "meta_train": "meta.training",
    "minimize": "blackbox.minimizing",
    "report": "api",
    "resume": "api",
    "train": "ppo.training",
}

__all__ = [
    "PPO",
    "Adapter",
    "CompiledEnv",
    "EGLConfig",
    "MetaConfig",
    "Optimizer",
    "Outcome",
    "PPOConfig",
    "Policy",
    "SurefootError",
    "adapt",
    "evaluate",
    "export",
    "import_sb3",
    "load",
    "meta_train",
    "minimize",
    "report",
    "resume",
    "train",
]


def __getattr__(name: str) -> Any:
    if name in ("pruning", "streaming"):
        return import_module(f"surefoot.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'surefoot' has no attribute {name!r}")
    return getattr(import_module(f"surefoot.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


_register_environments()
