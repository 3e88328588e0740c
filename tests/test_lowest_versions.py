"""The oldest releases that pyproject.toml allows must run every method, and export its result."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]
EXTRAS = ("prune", "optuna", "tensorboard")
PPO = "--steps 128 --num-envs 4 --rollout-steps 16 --minibatch-size 32 --eval-episodes 1"
PRUNE = "--params 0.8 --seconds 30 --search sensitivity --curve 0"
JOBS = [
    f"train CartPole-v1 {PPO} --tensorboard --out ppo",
    "export ppo ppo.onnx",
    f"tune CartPole-v1 {PPO} --trials 2 --confirm-seeds 1 --parallel 1 --space clip=0.1:0.3",
    "meta-train navigation --iterations 1 --tasks 2 --episodes 2 --horizon 8 --out meta",
    "adapt meta --updates 1 --episodes 2 --out adapted",
    "export adapted adapted.onnx",
    "minimize scipy.optimize:rosen --bounds -5:5 --dim 2 --budget 30 --out bayes",
    "minimize scipy.optimize:rosen --bounds a=-5:5 b=-5:5 --constraint a<=0.5 --out sqp",
    "stream train --traces trace.csv --steps 1 --out stream",
    "stream evaluate stream --traces synthetic:3 --out compared",
    "export stream controller.mjs",
    "export stream controller.onnx",
    f"prune {ROOT}/tests/networks.py:fixed --data images.npz {PRUNE} --out cnn",
    "export cnn cnn.onnx",
]
IN_PYTHON = """
import optuna, surefoot, torch, transformers

study = optuna.create_study(sampler=surefoot.OptunaSampler(seed=0))
study.optimize(lambda trial: (trial.suggest_float("x", -1, 1) - 0.3) ** 2, n_trials=12)
assert study.best_value < 1e-2

sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 20}
config = transformers.BertConfig(**sizes, intermediate_size=32)
bert = transformers.BertForSequenceClassification(config)
batches = [{"input_ids": torch.randint(1, 20, (32, 8))} for _ in range(4)]
result = surefoot.pruning.prune(bert, batches, macs=0.6, seconds=30, search="sensitivity", curve=0)
result.export("bert.onnx")
result.save_pretrained("bert")
surefoot.pruning.from_pretrained("bert")
"""


def run(*words):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True)
    assert done.returncode == 0, (words, done.stderr)
    assert "could not be written" not in done.stderr, done.stderr
    return done.stdout


def test_every_method_runs_and_exports_on_the_lowest_versions(tmp_path):
    uv, python = (sys.executable, "-m", "uv"), tmp_path / "venv/bin/python"
    install = (*uv, "pip", "install", "--python", python, "--cache-dir", tmp_path / "cache")
    run(*uv, "venv", "--python", sys.executable, tmp_path / "venv")
    extras = (f"--extra={name}" for name in EXTRAS)
    try:
        run(*install, "--resolution=lowest-direct", "-r", ROOT / "pyproject.toml", *extras)
        run(*install, "--no-deps", ROOT)
        assert run(python, "-c", "import numpy; print(numpy.__version__)").strip() == "2.0.0"

        np.savez("images.npz", x=np.random.default_rng(0).normal(size=(96, 3, 8, 8)))
        rows = (f"1 March 2024 10:00:{second:02},{900 + second}\n" for second in range(60))
        Path("trace.csv").write_text("time,kbps\n" + "".join(rows))
        for job in JOBS:
            summary = json.loads(run(python, "-m", "surefoot", *job.split(), "--json"))
            assert summary, job
        run(python, "-c", IN_PYTHON)
    finally:
        for folder in ("venv", "cache"):  # PyTorch's wheel brings 7 GB of CUDA with it.
            shutil.rmtree(tmp_path / folder, ignore_errors=True)
    exported = ["adapted", "bert", "cnn", "controller", "ppo"]
    assert sorted(path.stem for path in Path().glob("*.onnx")) == exported
