"""Users' keyword arguments as JSON, so that they come back with the types they had."""

from pathlib import Path, PurePath
from typing import Any

import numpy as np


def arguments_to_json(arguments: dict[str, Any]) -> dict[str, Any] | None:
    """None if some value has no such form."""
    try:
        return {key: _encode(value) for key, value in arguments.items()}
    except TypeError:
        return None


def arguments_from_json(saved: dict[str, Any]) -> dict[str, Any]:
    return {key: _decode(value) for key, value in saved.items()}


def _encode(value: Any) -> Any:
    """JSON's own types stand for themselves, except that every object names its type."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return {"numpy": [value.tolist(), str(value.dtype)]}
    if type(value) in (str, int, float, bool, type(None)):
        return value
    if type(value) is list:
        return [_encode(item) for item in value]
    if type(value) is tuple:
        return {"tuple": _encode(list(value))}
    if type(value) is dict:
        return {"dict": _encode([list(pair) for pair in value.items()])}
    if isinstance(value, PurePath):
        return {"path": str(value)}
    raise TypeError(value)


def _decode(value: Any) -> Any:
    match value:
        case {"numpy": [entries, dtype]}:
            return np.array(entries, dtype)[()]
        case {"tuple": items}:
            return tuple(_decode(items))
        case {"dict": pairs}:
            return dict(_decode(pairs))
        case {"path": text}:
            return Path(text)
    return [_decode(item) for item in value] if isinstance(value, list) else value
