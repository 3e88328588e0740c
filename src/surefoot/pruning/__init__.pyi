from .config import PruneConfig as PruneConfig
from .running import load as load
from .running import prune as prune
