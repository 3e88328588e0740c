"""Gymnasium wrappers, given as callables or as text: `module:Name(key=value)`."""

import ast
import inspect
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv

from surefoot.base.console import warn
from surefoot.base.errors import InputError, MissingExtraError
from surefoot.base.user_code import UNNAMED, importable_name, is_code_name, load_object
from surefoot.envs.spaces import GymEnv, GymVectorEnv
from surefoot.envs.vec_env import close_on_error

Wrapper = str | Callable[[Any], Any]
Wrappers = Sequence[Wrapper]
"""The innermost first."""

_CALL = re.compile(r"(.*?:[\w.]+)\s*(\(.*\))?", re.DOTALL)
_EXAMPLE = "gymnasium.wrappers:FrameStackObservation(stack_size=4)"


def checked_wrappers(wrappers: Wrappers | Wrapper) -> tuple[Wrapper, ...]:
    """Each name is loaded, and a file's path is made absolute."""
    checked: list[Wrapper] = []
    for wrapper in wrappers if isinstance(wrappers, list | tuple) else [wrappers]:
        if isinstance(wrapper, str):
            name, arguments = _split(wrapper)
            wrapper = f"{importable_name(name)}{arguments}"
        elif not callable(wrapper):
            raise InputError(
                f"A wrapper must be a class, a function or text such as {_EXAMPLE!r}, not "
                f"{wrapper!r:.200}."
            )
        _check_signature(wrapper, *parse_wrapper(wrapper))
        checked.append(wrapper)
    return tuple(checked)


def parse_wrapper(wrapper: Wrapper) -> tuple[Any, list[Any], dict[str, Any]]:
    """What to call, and its arguments after the environment. Only literals are evaluated."""
    if not isinstance(wrapper, str):
        return wrapper, [], {}
    name, arguments = _split(wrapper)
    try:
        call = ast.parse(f"f{arguments or '()'}", mode="eval").body
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
            raise ValueError(wrapper)
        positional = [ast.literal_eval(argument) for argument in call.args]
        keywords = {each.arg: ast.literal_eval(each.value) for each in call.keywords if each.arg}
        if len(keywords) < len(call.keywords):
            raise ValueError(wrapper)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise InputError(
            f"The arguments of the wrapper {wrapper!r:.200} must be Python literals, each given "
            "once: numbers, 'text' in quotes, True, None, lists and the like. For anything else, "
            "name a function of your own, as file.py:name."
        ) from None
    return load_object(name), positional, keywords


def wrapper_name(wrapper: Wrapper) -> str:
    """The text from which a later process can rebuild it, or `UNNAMED`."""
    if not isinstance(wrapper, partial):
        return wrapper if isinstance(wrapper, str) else importable_name(wrapper) or UNNAMED
    arguments = ", ".join(f"{key}={value!r}" for key, value in wrapper.keywords.items())
    text = f"{importable_name(wrapper.func)}({arguments})"
    try:
        return (
            text
            if parse_wrapper(text) == (wrapper.func, wrapper.args or [], wrapper.keywords)
            else UNNAMED
        )
    except ValueError:
        return UNNAMED


def apply_wrappers(env: GymEnv | GymVectorEnv, wrappers: Wrappers) -> GymEnv | GymVectorEnv:
    for wrapper in wrappers:
        function, positional, keywords = parse_wrapper(wrapper)
        kind = getattr(function, "func", function)
        wrong = gymnasium.Wrapper if isinstance(env, VectorEnv) else VectorEnv
        if isinstance(kind, type) and issubclass(kind, wrong):
            raise InputError(
                f"The wrapper {_label(wrapper)} does not fit {env}. Those in gymnasium.wrappers "
                "are for single environments, and those in gymnasium.wrappers.vector for vectors."
            )
        if getattr(kind, "__name__", "") == "NormalizeObservation":
            warn(
                "The statistics of NormalizeObservation are not saved with a policy. Leave it out, "
                "as normalize_observations does the same and saves them."
            )
        try:
            wrapped = function(env, *positional, **keywords)
        except gymnasium.error.DependencyNotInstalled as error:
            raise MissingExtraError(f"{_label(wrapper)} cannot be used: {error}") from None
        with close_on_error([wrapped]):
            if not isinstance(wrapped, gymnasium.Env | VectorEnv):
                raise InputError(
                    f"The wrapper {_label(wrapper)} must return an environment, not {wrapped!r}."
                )
        env = wrapped
    return env


def _split(text: str) -> tuple[str, str]:
    found = _CALL.fullmatch(text.strip())
    if found is None or not is_code_name(found[1]):
        raise InputError(
            f"The wrapper {text!r:.200} must have the form module:Name or file.py:name, with any "
            f"arguments in brackets, such as {_EXAMPLE!r}."
        )
    return found[1], found[2] or ""


def _check_signature(
    wrapper: Wrapper, function: Any, positional: list[Any], keywords: dict[str, Any]
) -> None:
    is_class: bool = isinstance(function, type)
    try:
        signature = inspect.signature(function.__init__ if is_class else function)
    except ValueError:  # Some extension types have none.
        return
    except TypeError:
        raise InputError(f"The wrapper {_label(wrapper)} is no class or function.") from None
    first = [None] * (2 if is_class else 1)
    try:
        signature.bind(*first, *positional, **keywords)
    except TypeError as error:
        takes = ", ".join(list(signature.parameters)[len(first) :]) or "no arguments"
        raise InputError(
            f"The wrapper {_label(wrapper)} cannot be made: {error}. After the environment it "
            f"takes {takes}."
        ) from None


def _label(wrapper: Wrapper) -> str:
    return wrapper if isinstance(wrapper, str) else getattr(wrapper, "__name__", repr(wrapper))


def time_limit(env: GymEnv) -> int | None:
    """That of the outermost `TimeLimit`, if there is one."""
    name = "_max_episode_steps"
    return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None
