"""Action masks: one flag for each option of each discrete choice, true where it is allowed."""

from collections.abc import Callable, Mapping
from types import ModuleType

import numpy as np

from surefoot.base.errors import InputError
from surefoot.envs.actions import ActionLayout
from surefoot.envs.observations import MASK_KEY
from surefoot.envs.spaces import Array, GymEnv, get_leaf
from surefoot.envs.vec_env import Info

MASK_METHOD = "action_masks"

MaskReader = Callable[[Info], object]


def find_mask_reader(env: GymEnv, info: Info) -> MaskReader | None:
    """A function from a step's `info` to the mask, or None if `env` offers no masks."""
    if MASK_KEY in info:
        return mask_from_info
    if not env.has_wrapper_attr(MASK_METHOD):
        return None

    def mask_from_method(_: Info) -> object:
        mask = env.get_wrapper_attr(MASK_METHOD)
        return mask() if callable(mask) else mask

    return mask_from_method


def refuse_late_mask(info: Info) -> None:
    """Refuse a mask from an environment whose first reset offered none."""
    if MASK_KEY in info:
        raise InputError(
            f"info[{MASK_KEY!r}] comes from step but did not come from reset. Return it from "
            "both, or set action_masks=False."
        )


def mask_from_info(info: Info) -> object:
    if MASK_KEY not in info:
        raise InputError(
            f"info[{MASK_KEY!r}] came with the first reset but is now missing. Return it from "
            "every reset and step, or set action_masks=False."
        )
    return info[MASK_KEY]


def pack_mask(
    mask: object, actions: ActionLayout, batch: tuple[int, ...] = (), xp: ModuleType = np
) -> Array:
    """Flat flags from a flat mask, or from one nested as the action space is."""
    try:
        if isinstance(mask, Mapping | tuple) and () not in actions.slots:
            mask = [
                get_leaf(mask, path)
                for path, slot in actions.slots.items()
                if slot.columns.start >= actions.continuous
            ]
            flags = xp.concatenate([_flatten(leaf, batch, xp) for leaf in mask], axis=-1)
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


def blocked(masks: Array, actions: ActionLayout) -> np.ndarray:
    """For each packed mask, whether it leaves some choice with no option."""
    starts = np.cumsum([0, *actions.counts[:-1]])
    return np.asarray(~np.logical_or.reduceat(masks, starts, axis=-1).all(axis=-1))


def _flatten(mask: object, batch: tuple[int, ...], xp: ModuleType) -> Array:
    if isinstance(mask, tuple | list) and not batch and np.ndim(mask[0]):  # One for each choice.
        return xp.concatenate([_flatten(part, batch, xp) for part in mask])
    flags = xp.asarray(mask)
    if flags.dtype.kind not in "biuf" or flags.shape[: len(batch)] != batch:
        raise TypeError(mask)
    return flags.reshape(*batch, -1) != 0
