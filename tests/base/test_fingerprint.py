"""Digests of inputs that have no name: equal for one problem, and different for another."""

from collections import deque
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pytest

from surefoot.base.fingerprint import fingerprint


@dataclass(slots=True)
class Slotted:
    shift: float


@dataclass
class Cached:
    shift: float

    @cached_property
    def double(self):
        return 2 * self.shift


def script(source, **names):
    """A function of a main script, which has no importable name."""
    return eval(source, {"__name__": "__main__"} | names)


@pytest.mark.parametrize(
    "make",
    [
        Slotted,
        Cached,
        lambda n: {n, "a"},
        lambda n: deque([n]),
        lambda n: np.array([n, None]),
        lambda n: lambda x: x + n,
        lambda n: script("lambda x: x + SHIFT", SHIFT=n),
        lambda n: script("lambda x: sum(v + SHIFT for v in x)", SHIFT=n),
    ],
)
def test_it_follows_the_values(make):
    assert fingerprint(make(1)) == fingerprint(make(1)) != fingerprint(make(2))


def test_using_an_object_does_not_change_it():
    used = Cached(1)
    assert used.double == 2
    assert fingerprint(used) == fingerprint(Cached(1))


def test_a_global_with_the_name_of_an_attribute_is_no_input():
    first, second = (script("lambda x: x.data", data=n) for n in (1, 2))
    assert fingerprint(first) == fingerprint(second)


def test_what_cannot_be_read_is_passed_over():
    class Broken(dict):
        def items(self):
            raise OSError

    np.savez("data.npz", x=[1])
    with np.load("data.npz") as closed:
        pass
    assert fingerprint(closed, Broken(), 1) != fingerprint(closed, Broken(), 2)
