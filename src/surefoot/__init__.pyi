from . import pruning as pruning
from . import streaming as streaming
from .api import load as load
from .api import report as report
from .api import resume as resume
from .base.errors import SurefootError as SurefootError
from .blackbox.api import minimize as minimize
from .blackbox.config import EGLConfig as EGLConfig
from .blackbox.optimizer import Optimizer as Optimizer
from .blackbox.sampler import OptunaSampler as OptunaSampler
from .envs.compiled import CompiledEnv as CompiledEnv
from .envs.compiled import Outcome as Outcome
from .meta.adaptation import adapt as adapt
from .meta.adapter import Adapter as Adapter
from .meta.config import MetaConfig as MetaConfig
from .meta.training import meta_train as meta_train
from .ppo.algorithm import PPO as PPO
from .ppo.api import sweep as sweep
from .ppo.api import train as train
from .ppo.config import PPOConfig as PPOConfig
from .ppo.evaluation import evaluate as evaluate
from .ppo.export import export as export
from .ppo.policy import Policy as Policy
from .ppo.sb3_import import import_sb3 as import_sb3
from .tuning.api import tune as tune

__version__: str
