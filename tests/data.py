"""The public data that docs/data.md lists. None of it is committed."""

import os
from pathlib import Path

import pytest

ROOT = Path(os.environ.get("SUREFOOT_DATA", Path(__file__).parents[1] / "data")).resolve()


def public_data(*parts):
    path = ROOT.joinpath(*parts)
    if not path.exists() and not any(each.is_file() for each in path.parents):  # In an archive.
        assert not os.environ.get("SUREFOOT_REQUIRE_DATA"), f"{path} is required, and is absent."
        pytest.skip(f"{path} is absent; see docs/data.md")
    return path
