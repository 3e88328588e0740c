"""The output of `iperf3 --json`, or of `--json-stream`. A file may hold several tests."""

import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from surefoot.base.errors import InputError
from surefoot.streaming.traces import Trace

_OPENING = re.compile(r"(\s*(warning|iperf3):.*\n)*[\s\[]*\{", re.I)
_SIGNATURE = re.compile(r'"version":\s*"iperf|"intervals":\s*\[|"event":\s*"interval",\s*"data"')


def is_iperf(text: str) -> bool:
    return bool(_OPENING.match(text) and _SIGNATURE.search(text, 0, 100_000))


def parse_iperf(name: str, label: str, text: str, notes: list[str]) -> list[Trace]:
    """A trace for each test, from the sum over its parallel streams."""
    traces = []
    try:
        tests = list(_tests(text))
        for number, test in enumerate(tests, 1):
            intervals = test.get("intervals", [])
            if "error" in test:
                if not intervals and len(tests) == 1:
                    raise InputError(f"{label}: iperf3 failed: {test['error']!s:.200}")
                notes.append(f"test {number} ended with an error: {test['error']!s:.100}")
            sums = [each["sum"] for each in intervals if not each["sum"].get("omitted")]
            if len(sums) < len(intervals):
                notes.append("the intervals that iperf3 marked as omitted were left out")
            if any("sum_bidir_reverse" in each for each in intervals):
                notes.append("the reverse direction of a two-way test was left out")
            if not any(each["bits_per_second"] for each in sums):
                notes.append(f"test {number} carried nothing, and was left out")
            else:
                times = np.cumsum([0, *(each["end"] - each["start"] for each in sums)])
                rates = np.array([0, *(each["bits_per_second"] for each in sums)], float) / 1e6
                suffix = f"#{number}" if len(tests) > 1 else ""
                traces.append(Trace(name + suffix, times, rates, format="iperf3"))
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        reason = f"{type(error).__name__}: {error}"
        raise InputError(f"{label} is not the whole JSON output of iperf3 ({reason}).") from None
    return traces


def _tests(text: str) -> Iterator[dict[str, Any]]:
    decoder, position = json.JSONDecoder(), 0
    streamed: dict[str, Any] = {}
    while (position := text.find("{", position)) >= 0:
        document, position = decoder.raw_decode(text, position)
        event = document.get("event")
        if streamed and event in ("start", None):
            yield streamed
            streamed = {}
        if event is None:
            yield document
        elif event == "interval":
            streamed.setdefault("intervals", []).append(document["data"])
        elif event == "error":
            streamed["error"] = document["data"]
    if streamed:
        yield streamed
