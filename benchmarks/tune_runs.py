"""`surefoot.tune` against Optuna's TPE with its median pruner, on one space and equal steps."""

import tempfile
from pathlib import Path
from typing import Any

import jax

import surefoot
from surefoot.tuning.search_space import default_variables

FRESH_SEEDS = range(5000, 5005)
jax.config.update("jax_enable_compilation_cache", True)  # Nothing here is timed.
jax.config.update("jax_compilation_cache_dir", str(Path(__file__).with_name("results") / "jax"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def score(env: str, steps: int, settings: dict[str, Any]) -> list[float]:
    """Trained and evaluated on seeds that no search had."""
    policies = (
        surefoot.train(env, steps, seed, progress=False, **settings) for seed in FRESH_SEEDS
    )
    return [surefoot.evaluate(p, env, 20, seed=1, baseline=False).mean_return for p in policies]


def ours(env: str, steps: int, trials: int, seed: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as out:
        options = {"confirm_seeds": 0, "parallel": 1, "progress": False}
        result = surefoot.tune(env, steps, trials=trials, seed=100 * seed, out=out, **options)
    spent = sum(trial.steps for trial in result.trials)
    return {"returns": score(env, steps, result.settings), "spent": spent} | result.settings


def tpe(env: str, steps: int, total: int, seed: int) -> dict[str, Any]:
    """It starts from the defaults too, and goes on until it has spent `total` steps."""
    import optuna

    base = surefoot.PPOConfig()
    variables = default_variables(base, learns_std=True, fixed=())
    spent = 0

    def objective(trial: optuna.Trial) -> float:
        nonlocal spent
        for name, (low, high, _, log, _, choices) in variables.items():
            if choices is None:
                trial.suggest_float(name, low, high, log=log)
            else:  # As an index, so that TPE knows their order too.
                trial.suggest_int(name, 0, len(choices) - 1)
        last: dict[str, float] = {}

        def report(metrics: dict[str, float], _: object) -> bool:
            last.update(metrics)
            if "eval_return" not in metrics or metrics["step"] >= steps:
                return False
            trial.report(metrics["eval_return"], metrics["step"] // (steps // 4))
            return trial.should_prune()

        options = {"callback": report, "progress": False, "eval_every": steps // 4}
        surefoot.train(env, steps, 100 * seed + trial.number, **options, **settings(trial))
        spent += last["step"]
        if last["step"] < steps:
            raise optuna.TrialPruned
        return last.get("final/eval_return", last["eval_return"])

    def settings(trial: Any) -> dict[str, Any]:
        return {k: (c[v] if (c := variables[k].choices) else v) for k, v in trial.params.items()}

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed))
    first = {name: getattr(base, name) for name in variables}
    study.enqueue_trial(
        {k: (c.index(v) if (c := variables[k].choices) else v) for k, v in first.items()}
    )
    while spent < total:
        study.optimize(objective, 1)
    best = settings(study.best_trial)
    return {"returns": score(env, steps, best), "trials": len(study.trials)} | best
