"""The types of the entries of `run.json`, which users may edit. Configs check their own values."""

from collections.abc import Iterator
from typing import Any

_NAME = str | None
_ENV = {"label": str, "name": _NAME, "kwargs": dict | None}
_SHAPES: dict[str, Any] = {
    "seed": int,
    "steps": int,
    "backend": str,
    "env": _ENV,
    "eval_env": (_ENV, None),
    "traces": {"label": str},
    "videos": list,
    "objective": {"label": str, "name": _NAME, "command": dict | None}
    | {"args": dict | None, "constraints": list | None},
    "space": dict.fromkeys(("x0", "bounds", "integer", "log"), list) | {"scale": list | None},
    "names": list | None,
    "model": {"label": str, "fingerprint": str},
    "ignore": list,
    "validates": bool,
    "versions": dict,
    "player": dict,
    "config": dict,
    **dict.fromkeys(("vary", "task", "sources"), dict | None),
    **dict.fromkeys(("network", "optimizer", "curiosity_model", "init", "source"), _NAME),
    **dict.fromkeys(("forward", "loss", "score", "cost"), _NAME),
}
"""A type, the shapes of a table's entries, or such a table and None if it may be null."""


def misfits(record: dict[str, Any]) -> Iterator[str]:
    """The entries that are not of their type."""
    shapes = _SHAPES
    if record["kind"] == "minimize":  # Only the neural methods have a config.
        shapes = shapes | {"config": dict | None}
    elif record["kind"] == "meta":  # Either entry may give its length.
        by_steps = isinstance(record.get("steps"), int)
        shapes = shapes | {"steps": int | None, "iterations": int | None if by_steps else int}
    return (key for key in record if key in shapes and not _fits(record[key], shapes[key]))


def _fits(value: Any, shape: Any) -> bool:
    if isinstance(shape, tuple):
        return value is None or _fits(value, shape[0])
    if isinstance(shape, dict):
        return isinstance(value, dict) and all(
            key in value and _fits(value[key], inner) for key, inner in shape.items()
        )
    return isinstance(value, shape)
