"""Optional dependencies."""

from importlib import import_module
from types import ModuleType

from surefoot.base.errors import MissingExtraError


def missing_extra(extra: str, purpose: str) -> MissingExtraError:
    return MissingExtraError(f'{purpose} needs the {extra} extra: pip install "surefoot[{extra}]"')


def import_extra(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or say in one line how to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise missing_extra(extra, purpose) from error
