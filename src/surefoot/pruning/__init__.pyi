from .api import from_pretrained as from_pretrained
from .api import load as load
from .api import prune as prune
from .config import PruneConfig as PruneConfig
