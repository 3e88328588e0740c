"""What the commands that make or resume a run print."""

import shlex
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from surefoot import api
from surefoot.base.console import log_message
from surefoot.base.text import (
    format_count,
    format_interval,
    format_number,
    format_table,
    format_value,
    format_with_margin,
)
from surefoot.cli.common import Output
from surefoot.pruning.summary import Report
from surefoot.runs.algorithm import RunResult
from surefoot.runs.folder import PRUNED, REPORT
from surefoot.runs.intervals import mean_and_margin
from surefoot.runs.launch import warn_if_report_fails
from surefoot.runs.ranking import SweepResult

Summary = dict[str, Any]
MAX_VALUES_SHOWN = 20


def describe_run(summary: Summary) -> Output:
    path = summary["path"]
    if summary.get("warning"):
        log_message(f"warning: {summary['warning']}")
    lines = list(_LINES.get(summary["kind"], _training)(summary))
    lines += _stopped_early(summary["stopped_by"], path)
    return Output(summary, "\n".join([*lines, f"Run: {path}", f"Report: {Path(path, REPORT)}"]))


def describe_runs(folder: Path, summaries: list[Summary]) -> Output:
    """Runs of `train` and `meta-train` get totals, and a report that compares them."""
    if not all("backend" in run for run in summaries):
        outputs = [describe_run(run) for run in summaries]
        text = "\n\n".join(output.text for output in outputs)
        return outputs[0] if len(outputs) == 1 else Output({"runs": summaries}, text)
    totals = {
        key: sum(run[key] for run in summaries) for key in ("steps", "seconds", "compile_seconds")
    }
    data = totals | {"backend": summaries[0]["backend"], "path": str(folder), "runs": summaries}
    lines = [f"{format_count(len(summaries), 'run')} took {totals['seconds']:.1f} s."]
    paths = [Path(run["path"]) for run in summaries]
    # The returns of other runs than one command's seeds may not be comparable.
    if all(path.parent == folder and path.match("seed-*") for path in paths):
        lines += _over_seeds(summaries)
    lines += _where(folder, summaries)
    with warn_if_report_fails(folder):
        lines.append(f"Report: {api.report(folder)}")
    return Output(data, "\n".join(lines))


def describe_sweep(sweep: RunResult[SweepResult]) -> Output:
    result, summary = sweep
    runs, failed = summary["runs"], len(summary["failed"])
    lines = [f"{format_count(len(runs) + failed, 'run')} took {summary['seconds']:.1f} s."]
    if failed:
        lines.append(f"{failed} of them diverged.")
    if len(result.ranking) == 1:
        lines += _over_seeds(runs)
    else:
        lines.append(format_table(result.table()[: 1 + MAX_VALUES_SHOWN]))
    lines += _where(result.path, runs)
    return Output(summary, "\n".join([*lines, f"Report: {result.path / REPORT}"]))


def _over_seeds(runs: list[Summary]) -> Iterator[str]:
    if scores := [run["eval_return"] for run in runs if run["eval_return"] is not None]:
        each = ", ".join(map(format_number, scores))
        if len(scores) > MAX_VALUES_SHOWN:
            each = f"from {format_number(min(scores))} to {format_number(max(scores))}"
        seeds = f" (95% interval; {each})" if len(set(scores)) > 1 else ""
        yield f"Evaluation return: {format_with_margin(*mean_and_margin(scores))}{seeds}"
    yield from _success(runs)


def _where(folder: Path, runs: list[Summary]) -> Iterator[str]:
    for reason in dict.fromkeys(run["stopped_by"] for run in runs):
        yield from _stopped_early(reason, str(folder))
    yield f"Runs: {folder}"


def _stopped_early(reason: str, path: str) -> Iterator[str]:
    if reason in _STOPPED_EARLY:
        yield f"{_STOPPED_EARLY[reason]} To resume: surefoot resume {shlex.quote(path)}"


def _training(run: Summary) -> Iterator[str]:
    backend = f" ({run['backend']} backend)" if "backend" in run else ""
    yield (
        f"Reached {run['steps']:,} steps in {run['seconds']:.1f} s, of which "
        f"{run['compile_seconds']:.1f} s compiling{backend}."
    )
    if run.get("eval_returns"):
        each = ", ".join(map(format_number, run["eval_returns"]))
        yield f"Return on held-out tasks, before adapting and after each update: {each}"
    elif run.get("validation_qoe") is not None:
        yield f"Validation QoE of the policy kept: {format_number(run['validation_qoe'])}"
    elif run.get("eval_return") is not None:
        yield f"Evaluation return: {format_number(run['eval_return'])}"
    if "eval_success_rates" in run:
        yield f"Success rate: {', '.join(f'{rate:.0%}' for rate in run['eval_success_rates'])}"
    else:
        yield from _success([run])
    if "policy_steps" in run:
        yield f"That is the policy from step {run['policy_steps']:,}, which beat the last one."


def _success(runs: list[Summary]) -> Iterator[str]:
    """In the last evaluation; or without one, in the last training episodes."""
    for key, name in (("eval_success_rate", "Success"), ("success_rate", "Training success")):
        if rates := [run[key] for run in runs if key in run]:
            yield f"{name} rate: {sum(rates) / len(rates):.0%}"
            return


def _adaptation(run: Summary) -> Iterator[str]:
    tasks = format_count(run["tasks"], "task")
    yield f"{run['env']}, {tasks}, {run['episodes']} episodes an update"
    names = list(dict.fromkeys(name for info in run["infos"] for name in info))
    rows = [
        [
            str(update),
            format_number(mean),
            format_interval(*run["intervals"][update]),
            *(
                format_number(x) if (x := run["infos"][update].get(n)) is not None else ""
                for n in names
            ),
        ]
        for update, mean in enumerate(run["mean_returns"])
    ]
    extras = (name.removeprefix("info/") if "/" in name else "success" for name in names)
    yield format_table([["updates", "return", "95% interval", *extras], *rows])
    if run["tasks"] > 1:
        yield "The run holds the policy that was adapted to the first task."


def _stream_adaptation(run: Summary) -> Iterator[str]:
    before, after = format_number(run["qoe_before"]), format_number(run["qoe_after"])
    if run["updates_kept"]:
        yield f"Cross-validated QoE rose from {before} to {after}, at update {run['updates_kept']}."
    else:
        yield f"No update clearly beat the old policy's QoE of {before}, so it is kept."


def _minimization(run: Summary) -> Iterator[str]:
    failed = f", of which {run['failures']:,} failed" if run["failures"] else ""
    yield f"{run['message']} {run['nfev']:,} evaluations{failed}."
    error = f" ± {run['fun_error']:.2g} (standard error)" if run.get("fun_error") else ""
    yield "Value: none" if run["fun"] is None else f"Value: {run['fun']:.10g}{error}"
    names = run["names"] or [f"x{index}" for index in range(len(run["x"]))]
    rows = [[name, format_value(value)] for name, value in zip(names, run["x"], strict=True)]
    for row, stderr in zip(rows, run.get("stderr") or (), strict=False):
        row.append("" if stderr is None else f"± {stderr:.2g}")
    yield format_table(rows[:MAX_VALUES_SHOWN])
    if len(rows) > MAX_VALUES_SHOWN:
        yield f"and {len(rows) - MAX_VALUES_SHOWN:,} more; --json lists them all"
    if outputs := list(run.get("outputs", {}).items())[:MAX_VALUES_SHOWN]:
        yield "Outputs: " + ", ".join(f"{name} = {format_value(value)}" for name, value in outputs)


def _tuning(run: Summary) -> Iterator[str]:
    states = Counter(trial["state"].replace("stopped", "stopped early") for trial in run["trials"])
    ends = ", ".join(f"{count} {state}" for state, count in states.items())
    yield f"{format_count(len(run['trials']), 'trial')} in {run['seconds']:.1f} s: {ends}."
    yield format_table(run["table"])
    yield run["verdict"]
    yield f"To train with the tuned settings, add: --config {shlex.quote(run['config_file'])}"


def _pruning(run: Summary) -> Iterator[str]:
    yield str(Report.from_json(run))
    yield f"Model: {Path(run['path'], PRUNED)}"


_STOPPED_EARLY = {"max_seconds": "Time ran out.", "callback": "A callback stopped the run."}
_LINES: dict[str, Callable[[Summary], Iterator[str]]] = {
    "adapt": _adaptation,
    "stream-adapt": _stream_adaptation,
    "minimize": _minimization,
    "prune": _pruning,
    "tune": _tuning,
}
