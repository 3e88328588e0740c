"""What released programs and saved runs rely on."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import surefoot

from helpers import rows

FIXTURES = Path(__file__).with_name("fixtures")


def test_the_public_names():
    names = "PPO Adapter CompiledEnv EGLConfig MetaConfig Optimizer Outcome PPOConfig Policy"
    names += " SurefootError adapt evaluate export import_sb3 load meta_train minimize report"
    names += " resume train"
    assert surefoot.__all__ == names.split()
    assert all(getattr(surefoot, name).__name__ == name for name in surefoot.__all__)


@pytest.mark.parametrize(
    "saved", sorted(FIXTURES.glob("format-*/*/expected.json")), ids=lambda path: path.parent.name
)
def test_a_saved_run_still_loads_resumes_and_reports(saved):
    """`expected.json` has what the release that wrote the run predicted, and logged next."""
    shutil.copytree(saved.parent, "run")
    expected = json.loads(Path("run/expected.json").read_text())
    for best in (False, True):
        policy = surefoot.load("run", best=best)
        np.testing.assert_allclose(
            policy.predict(expected["observation"])[0], expected["action"], rtol=1e-4
        )
        np.testing.assert_allclose(
            policy.value(expected["observation"]), expected["value"], rtol=1e-4
        )
    surefoot.resume("run", expected["next_row"]["step"])
    assert rows("run")[-1] == pytest.approx(expected["next_row"], rel=1e-2, abs=1e-4)
    assert surefoot.report("run").is_file()
