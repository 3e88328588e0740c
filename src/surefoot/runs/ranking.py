"""What a sweep found: its settings in order of their mean return, and the report on that."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from surefoot.base.text import format_count, format_interval, format_number, format_table
from surefoot.runs.charts import COLORS
from surefoot.runs.curves import read_curves
from surefoot.runs.folder import RECORD, REPORT
from surefoot.runs.grid import Settings, SweepRecord, describe
from surefoot.runs.intervals import mean_and_margin
from surefoot.runs.notebook import ReportPath
from surefoot.runs.page import Drawing, Page
from surefoot.runs.report import Column, Report
from surefoot.runs.spec import read_spec

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_PLOTTED = 20
MAX_ERRORS_SHOWN = 20


class Member(NamedTuple):
    path: Path
    """Its run folder."""
    seed: int
    settings: Settings
    score: float | None
    """None if it failed, or has not logged one."""
    error: str | None


class Setting(NamedTuple):
    """One combination of the grid, over its seeds."""

    settings: Settings
    mean: float | None
    interval: tuple[float, float] | None
    """The 95% interval of the mean. It takes two scores."""
    members: list[Member]

    @property
    def failures(self) -> int:
        return sum(member.error is not None for member in self.members)


@dataclass(frozen=True)
class SweepResult:
    path: Path
    metric: str
    """What the scores measure."""
    ranking: list[Setting]
    """The best first. A setting with failures comes after those with fewer."""
    caveats: list[str] = field(default_factory=list)
    """What to know before trusting the ranking."""

    @property
    def best(self) -> Setting:
        return self.ranking[0]

    @property
    def members(self) -> list[Member]:
        return [member for setting in self.ranking for member in setting.members]

    def table(self) -> list[list[str]]:
        rows = [["Setting", "Rank", self.metric, "95% interval", "Seeds", "Failed"]]
        for place, setting in enumerate(self.ranking, 1):
            mean = "none" if setting.mean is None else format_number(setting.mean)
            interval = format_interval(*setting.interval) if setting.interval else "none"
            scored = sum(member.score is not None for member in setting.members)
            name = describe(setting.settings) or "as given"
            rows.append([name, str(place), mean, interval, str(scored), str(setting.failures)])
        return rows

    def __repr__(self) -> str:
        return format_table(self.table())

    def _repr_html_(self) -> str | None:
        return ReportPath(self.path, REPORT)._repr_html_()


def rank(folder: Path, record: SweepRecord, report: Report[Any]) -> SweepResult:
    """By the first of the report's `scores` that any member has logged."""
    present = [each for each in record.members if (folder / each.folder / RECORD).exists()]
    found = [_Log.read(folder / each.folder, record, report) for each in present]
    logged = (column for column in report.scores if any(column in log.scores for log in found))
    column = next(logged, report.scores[0])
    groups = defaultdict(list)
    trained = []
    for each, log in zip(present, found, strict=True):
        error = None if log.is_complete else each.error  # It may have been resumed on its own.
        score = None if error else log.scores.get(column)
        settings = {k: tuple(v) if isinstance(v, list) else v for k, v in each.settings.items()}
        member = Member(folder / each.folder, each.seed, settings, score, error)
        groups[tuple(settings.items())].append(member)
        trained += [] if error else [(member, log)]
    ranking = sorted(map(summarize, groups.values()), key=_order)
    return SweepResult(folder, column.heading, ranking, list(_caveats(trained)))


def build_page(result: SweepResult, report: Report[Any]) -> Page:
    """The ranking, and then the usual report on the best few settings."""
    best = result.ranking[: len(COLORS)]
    paths = [member.path for setting in best for member in setting.members]
    if len(result.ranking) == 1:
        page = report.build(paths)
        _add_caveats(page, result)
        return page
    page = Page(f"A sweep of {report.title.format(read_spec(paths[0], report.spec).label)}")
    header, *rows = result.table()
    page.table(header, rows)
    page.paragraph(
        "The mean over seeds, with Student's 95% interval. Where two intervals overlap much, more "
        "seeds may change the order. The best score is biased upward by its selection, so "
        "confirm it on new seeds."
    )
    if any(setting.mean is not None for setting in result.ranking):
        note = "A line for each rank: the mean with its interval, and a dot for each seed."
        page.drawings([Drawing(result.metric, note, partial(_paint, result))], large=True)
    _add_caveats(page, result)
    every = len(best) == len(result.ranking)
    page.extend(report.build(paths, "The settings" if every else f"The best {len(best)} settings"))
    return page


class _Log(NamedTuple):
    """What the ranking takes from a member's metrics."""

    scores: dict[Column, float]
    is_complete: bool
    kl_digest: int | None
    """Runs whose updates were the same agree on it."""

    @classmethod
    def read(cls, path: Path, sweep: SweepRecord, report: Report[Any]) -> "_Log":
        curves, spec = read_curves(path), read_spec(path, report.spec).with_overrides(sweep.lengths)
        scores = {c: c.value(curves) for c in report.scores if c.metric in curves}
        counters = ((curves.get(n.removesuffix("s")), getattr(spec, n)) for n in spec.lengths)
        is_complete = any(c and total and c.values[-1] >= total for c, total in counters)
        if is_complete and (evaluations := curves.get(report.scores[0].metric)):
            is_complete = evaluations.steps[-1] == curves["step"].steps[-1]
        digest = hash(curves["kl"].values.tobytes()) if "kl" in curves else None
        return cls(scores, is_complete, digest)


def _caveats(trained: list[tuple[Member, _Log]]) -> Iterator[str]:
    if short := sum(not log.is_complete for _, log in trained):
        yield f"{short} of the runs stopped early, and are ranked by their latest score."
    for name in trained[0][0].settings if trained else ():
        digests = defaultdict(list)
        for member, log in trained:
            if log.kl_digest is not None:
                others = (value for key, value in member.settings.items() if key != name)
                digests[member.seed, *others].append(log.kl_digest)
        compared = [each for each in digests.values() if len(each) > 1]
        if compared and all(len(set(each)) == 1 for each in compared):
            yield f"{name} had no effect on training: its values gave identical updates."


def summarize(members: list[Member]) -> Setting:
    scores = [member.score for member in members if member.score is not None]
    if not scores:
        return Setting(members[0].settings, None, None, members)
    mean, margin = map(float, mean_and_margin(scores))
    interval = (mean - margin, mean + margin) if len(scores) > 1 else None
    return Setting(members[0].settings, mean, interval, members)


def _order(setting: Setting) -> tuple[bool, float, float]:
    return setting.mean is None, setting.failures / len(setting.members), -(setting.mean or 0.0)


def _paint(result: SweepResult, axes: "Axes") -> None:
    shown = result.ranking[:MAX_PLOTTED]
    for place, setting in enumerate(shown, 1):
        if setting.mean is None:
            continue
        color = COLORS[place - 1] if place <= len(COLORS) else "#999999"
        own = [member.score for member in setting.members if member.score is not None]
        axes.plot(own, [place] * len(own), ".", color=color, alpha=0.4)
        axes.plot(setting.mean, place, "D", color=color)
        if setting.interval is not None:
            axes.plot(setting.interval, [place, place], color=color)
    axes.set_yticks(range(1, len(shown) + 1))
    axes.set_ylim(len(shown) + 0.5, 0.5)
    axes.set_ylabel("rank")


def _add_caveats(page: Page, result: SweepResult) -> None:
    for caveat in result.caveats:
        page.paragraph(caveat)
    if failed := [member for member in result.members if member.error]:
        page.heading(f"{format_count(len(failed), 'run')} failed")
        for member in failed[:MAX_ERRORS_SHOWN]:
            reason = (member.error or "").splitlines()[-1]
            page.paragraph(f"{member.path.relative_to(result.path)}: {reason}")
