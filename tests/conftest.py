import os

import jax
import pytest
from hypothesis import settings

import shapes

shapes.install()
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """Many tests, and the processes that they start, compile the same small programs."""
    if (cache := getattr(config, "cache", None)) is not None:
        options = {
            "jax_compilation_cache_dir": str(cache.mkdir("jax")),
            "jax_persistent_cache_min_compile_time_secs": 0,
        }
        for name, value in options.items():
            jax.config.update(name, value)
            os.environ[name.upper()] = str(value)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))


@pytest.fixture(autouse=True)
def _no_charts_unless_marked(request, monkeypatch):
    """Every run ends with a report, and drawing its charts is much of a small run's time."""
    if request.node.get_closest_marker("charts") is None:
        monkeypatch.setattr("surefoot.runs.page.draw", lambda *_, **__: "")
