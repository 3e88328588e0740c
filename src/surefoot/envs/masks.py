"""Action masks: one flag for each option of each discrete choice, true where it is allowed."""

from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import numpy as np
from gymnasium import Env

from surefoot.base.errors import InputError
from surefoot.envs.actions import ActionLayout
from surefoot.envs.spaces import get_leaf

INFO_KEY = "action_mask"
METHOD = "action_masks"

MaskReader = Callable[[Mapping[str, Any]], Any]


def find_mask_reader(env: Env[Any, Any], info: Mapping[str, Any]) -> MaskReader | None:
    """A function from a step's `info` to the mask, or None if `env` offers no masks."""
    if INFO_KEY in info:
        return mask_from_info
    if not env.has_wrapper_attr(METHOD):
        return None
    return lambda _: mask() if callable(mask := env.get_wrapper_attr(METHOD)) else mask


def refuse_late_mask(info: Mapping[str, Any] | None) -> None:
    """For an environment whose first reset offered no mask."""
    if info and INFO_KEY in info:
        raise InputError(
            f"info[{INFO_KEY!r}] comes from step but did not come from reset. Return it from "
            "both, or set action_masks=False."
        )


def mask_from_info(info: Mapping[str, Any]) -> Any:
    if INFO_KEY not in info:
        raise InputError(
            f"info[{INFO_KEY!r}] came with the first reset but is now missing. Return it from "
            "every reset and step, or set action_masks=False."
        )
    return info[INFO_KEY]


def pack_mask(
    mask: Any, actions: ActionLayout, batch: tuple[int, ...] = (), xp: ModuleType = np
) -> Any:
    """Flat flags from a flat mask, or from one nested as the action space is."""
    try:
        if isinstance(mask, Mapping | tuple) and () not in actions.slots:
            slots = actions.slots.items()
            mask = [
                get_leaf(mask, path) for path, s in slots if s.columns.start >= actions.continuous
            ]
            flags = xp.concatenate([_flatten(part, batch, xp) for part in mask], axis=-1)
        else:
            flags = _flatten(mask, batch, xp)
    except (KeyError, IndexError, TypeError, ValueError):
        flags = None
    if flags is None or flags.shape != (*batch, actions.options):
        raise InputError(
            f"An action mask for {actions.space} must hold {actions.options} flags for each "
            f"observation, one for each option of each choice, but it is {mask!r}."
        )
    return flags


def blocked(masks: np.ndarray, actions: ActionLayout) -> Any:
    """For each packed mask, whether it leaves some choice with no option."""
    starts = np.cumsum([0, *actions.counts[:-1]])
    return ~np.logical_or.reduceat(masks, starts, axis=-1).all(axis=-1)


def _flatten(mask: Any, batch: tuple[int, ...], xp: ModuleType) -> Any:
    if isinstance(mask, tuple | list) and not batch and np.ndim(mask[0]):  # One for each choice.
        return xp.concatenate([_flatten(part, batch, xp) for part in mask])
    flags = xp.asarray(mask)
    if flags.dtype.kind not in "biuf" or flags.shape[: len(batch)] != batch:
        raise TypeError(mask)
    return flags.reshape(*batch, -1) != 0
