"""What the commands that make or resume a run print."""

import shlex
from pathlib import Path
from typing import Any

from surefoot import api
from surefoot.base.text import format_number, format_table
from surefoot.cli.common import Output
from surefoot.pruning.summary import Report
from surefoot.runs.folder import PRUNED, REPORT
from surefoot.runs.intervals import mean_and_margin


def one_run(summary: dict[str, Any]) -> Output:
    path = summary["path"]
    backend = f" ({summary['backend']} backend)" if "backend" in summary else ""
    lines = [
        f"Reached {summary['steps']:,} steps in {summary['seconds']:.1f} s, of which "
        f"{summary['compile_seconds']:.1f} s compiling{backend}."
    ]
    if returns := summary.get("eval_returns"):
        each = ", ".join(map(format_number, returns))
        lines.append(f"Return on held-out tasks, before adapting and after each update: {each}")
    elif summary.get("validation_qoe") is not None:
        lines.append(f"Best validation QoE: {format_number(summary['validation_qoe'])}")
    elif summary.get("eval_return") is not None:
        lines.append(f"Evaluation return: {format_number(summary['eval_return'])}")
    if summary.get("stopped_by") == "max_seconds":
        lines.append(f"Time ran out. To go on: surefoot resume {shlex.quote(path)}")
    return Output(summary, "\n".join([*lines, f"Run: {path}", f"Report: {Path(path, REPORT)}"]))


def several_runs(folder: Path, summaries: list[dict[str, Any]]) -> Output:
    """Also writes the report that compares them."""
    totals = {
        key: sum(run[key] for run in summaries) for key in ("steps", "seconds", "compile_seconds")
    }
    data = totals | {"backend": summaries[0]["backend"], "path": str(folder), "runs": summaries}
    lines = [f"{len(summaries)} runs took {totals['seconds']:.1f} s."]
    scores = [run["eval_return"] for run in summaries if run["eval_return"] is not None]
    # The returns of other runs than one command's seeds may not be comparable.
    if scores and all(
        Path(run["path"]).parent == folder and Path(run["path"]).match("seed-*")
        for run in summaries
    ):
        mean, margin = mean_and_margin(scores)
        each = ", ".join(map(format_number, scores))
        lines.append(
            f"Evaluation return: {format_number(mean)} ± {format_number(margin)} (95% interval; {each})"
        )
    return Output(data, "\n".join([*lines, f"Runs: {folder}", f"Report: {api.report(folder)}"]))


def minimized(summary: dict[str, Any]) -> Output:
    path, x, value = summary["path"], summary["x"], summary["fun"]
    names = summary["names"] or [f"x{index}" for index in range(len(x))]
    failed = f", of which {summary['failures']:,} failed" * bool(summary["failures"])
    error = f" ± {summary['fun_error']:.2g} (standard error)" if summary.get("fun_error") else ""
    rows = [[name, f"{place:.10g}"] for name, place in zip(names, x, strict=True)]
    lines = [
        f"{summary['message']} {summary['nfev']:,} evaluations{failed}.",
        "Value: none" if value is None else f"Value: {value:.10g}{error}",
        format_table(rows[:20])
        + f"\nand {len(rows) - 20:,} more; --json lists them all" * (len(rows) > 20),
    ]
    return Output(summary, "\n".join([*lines, f"Run: {path}", f"Report: {Path(path, REPORT)}"]))


def pruned(summary: dict[str, Any]) -> Output:
    report, path = Report.from_json(summary), Path(summary["path"])
    lines = [str(report), f"Model: {path / PRUNED}", f"Run: {path}", f"Report: {path / REPORT}"]
    return Output(summary, "\n".join(lines))


def each_in_turn(summaries: list[dict[str, Any]]) -> Output:
    """For runs whose results cannot be averaged."""
    outputs = [
        (minimized if "nfev" in run else pruned if "macs" in run else one_run)(run)
        for run in summaries
    ]
    if len(outputs) == 1:
        return outputs[0]
    return Output({"runs": summaries}, "\n\n".join(output.text for output in outputs))
