"""The shared data, which lies beside the project and is never committed."""

import os
from pathlib import Path

import pytest

ROOT = Path(os.environ.get("SUREFOOT_DATA", Path(__file__).parents[2] / "shared" / "data"))


def shared(*parts):
    path = ROOT.joinpath(*parts)
    if not ROOT.is_dir():
        assert not os.environ.get("SUREFOOT_REQUIRE_DATA"), f"{ROOT} is required, and is absent."
        pytest.skip(f"{ROOT} is absent")
    return path
