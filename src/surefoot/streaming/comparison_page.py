"""The report of `evaluate`: scores by network, their tails, and the playbacks that went worst."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from surefoot.base.text import format_count, format_number
from surefoot.runs.charts import line_style
from surefoot.runs.page import Drawing, Page
from surefoot.streaming.simulator import ChunkInfo

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from surefoot.streaming.comparison import Comparison

PLAYBACKS_SHOWN = 3
LOSSES_LISTED = 10
MAX_NETWORKS_SHOWN = 30
_CDF_LABELS = {
    "qoe": ("QoE", "Further right is better.", "QoE for each chunk"),
    "bitrate": ("Bitrate", "The mean over a playback.", "Mbit/s"),
    "rebuffering_ratio": (
        "Rebuffering ratio",
        "Further left is better.",
        "percent of the viewing time",
    ),
    "switching": ("Switching", "The mean change in bitrate between chunks.", "Mbit/s"),
}
_NOT_BASELINES = ("policy", "optimum")


def comparison_page(result: "Comparison") -> Page:
    video, player, scores = result.video, result.player, result.scores
    page = Page(f"Bitrate controllers on {format_count(len(result.traces), 'trace')}")
    page.paragraph(
        f"These are simulator scores for the video {video.name}, under the {player.qoe} QoE. "
        "Confidence intervals are paired by trace. Rebuffering is the stalled share of the viewing "
        "time, after start-up."
    )
    for caveat in result.caveats:
        page.paragraph(f"Warning: {caveat}")
    header, *rows = result.table()
    page.table(header, rows)

    subject = "policy" if "policy" in scores else "mpc"
    others = {k: x for k, x in result.qoe.items() if k not in (*_NOT_BASELINES, subject)}
    baseline = max(others, key=others.__getitem__)
    _add_networks(page, result, subject, baseline)
    _add_tails(page, result)

    page.heading(f"Where {subject} loses most to {baseline}, the best of the others")
    losses = scores[baseline]["qoe"] - scores[subject]["qoe"]
    lost = [index for index in np.argsort(-losses)[:LOSSES_LISTED] if losses[index] > 0]
    page.paragraph(f"It loses on {np.count_nonzero(losses > 0):,} of the {len(losses):,} traces.")
    if lost:
        _add_losses(page, result, lost, [subject, baseline])
        _add_playbacks(page, result, lost[:PLAYBACKS_SHOWN], [subject, baseline])
    worst = scores[subject]["qoe"].argsort()[:PLAYBACKS_SHOWN]
    if unseen := [index for index in worst if index not in lost[:PLAYBACKS_SHOWN]]:
        page.heading(f"The worst playbacks of {subject}")
        _add_playbacks(page, result, unseen, [subject, baseline])

    page.heading("Settings")
    settings = player.in_effect([video])
    settings |= {"bitrates": ", ".join(map(format_number, video.bitrates)), "chunks": video.chunks}
    page.table(["Setting", "Value"], [[name, str(value)] for name, value in settings.items()])
    return page


def _add_networks(page: Page, result: "Comparison", subject: str, baseline: str) -> None:
    networks = sorted(result.networks.items(), key=lambda item: -len(item[1]))
    if len(networks) < 2:
        return
    page.heading("By network")
    if len(networks) > MAX_NETWORKS_SHOWN:
        page.paragraph(f"The {MAX_NETWORKS_SHOWN} with the most traces; scores.csv has them all.")
    rows = []
    for name, own in networks[:MAX_NETWORKS_SHOWN]:
        part = result.subset(own)
        low, high = part.difference(subject, baseline)
        pair = [part.chunks[each].scores() for each in (subject, baseline)]
        rows.append(
            [
                name,
                f"{len(own):,}",
                *(f"{scores['qoe'].mean():.3f}" for scores in pair),
                f"{low:+.3f} to {high:+.3f}" if len(own) > 1 else f"{low:+.3f}",
                " / ".join(f"{scores['rebuffering_ratio'].mean():.2%}" for scores in pair),
                " / ".join(f"{np.mean(scores['stalls'] > 0):.0%}" for scores in pair),
            ]
        )
    stalls = ["rebuffering", "with a stall"]
    page.table(["network", "traces", subject, baseline, "difference, 95%", *stalls], rows)


def _add_tails(page: Page, result: "Comparison") -> None:
    scores = result.scores
    page.heading("Tails")
    rows = [
        [
            name,
            *(f"{x:.3f}" for x in np.percentile(each["qoe"], [0, 5, 50])),
            *(f"{x:.2%}" for x in np.percentile(each["rebuffering_ratio"], [95, 100])),
            *(f"{x:.2f}" for x in np.percentile(each["startup"], [95, 100])),
        ]
        for name, each in scores.items()
    ]
    header = ["controller", "QoE: worst", "5%", "median", "rebuffering: 95%", "worst"]
    page.table([*header, "start-up, s: 95%", "worst"], rows)
    page.heading("Fraction of traces at or below each score")
    page.legend(scores)
    cdfs = []
    for key, (title, note, unit) in _CDF_LABELS.items():
        samples = [
            each[key] * (100 if unit.startswith("percent") else 1) for each in scores.values()
        ]
        cdfs.append(Drawing(title, note, partial(_plot_cdfs, samples, unit)))
    page.drawings(cdfs, large=True)


def _add_losses(page: Page, result: "Comparison", lost: list[int], names: list[str]) -> None:
    scores = [result.chunks[name].scores() for name in names]
    rows = [
        [
            result.traces[index].name,
            format_number(result.traces[index].mean),
            *(f"{each['qoe'][index]:.3f}" for each in scores),
            " / ".join(f"{each['bitrate'][index]:.2f}" for each in scores),
            " / ".join(f"{each['rebuffering_ratio'][index]:.1%}" for each in scores),
        ]
        for index in lost
    ]
    page.table(["trace", "link, Mbit/s", *names, "bitrate, Mbit/s", "rebuffering"], rows)


def _add_playbacks(page: Page, result: "Comparison", traces: list[int], shown: list[str]) -> None:
    names, scores = list(result.chunks), result.scores
    page.legend(names, only=shown)
    for index in traces:
        by_style = {
            names.index(name): ChunkInfo._make(field[index] for field in result.chunks[name])
            for name in shown
        }
        qoe = ", ".join(f"{name} {scores[name]['qoe'][index]:.3f}" for name in shown)
        note = f"Bitrate in Mbit/s, over the throughput in grey. QoE: {qoe}."
        bitrates = Drawing(result.traces[index].name, note, partial(_plot_bitrates, by_style))
        note = "Seconds of video. Shading marks rebuffering."
        buffers = Drawing("Buffer", note, partial(_plot_buffers, by_style))
        page.drawings([bitrates, buffers], large=True)


def _plot_cdfs(samples: list[np.ndarray], unit: str, axes: "Axes") -> None:
    """A far tail, as from an outage, goes on a logarithmic scale and does not flatten the rest."""
    for index, values in enumerate(samples):
        color, dash = line_style(index)
        axes.ecdf(values, color=color, linestyle=dash, compress=False)
    body = max(float(np.percentile(np.abs(samples), 85)), 0.5)
    if np.abs(samples).max() > 3 * body:
        edge = float(f"{body:.1g}")
        axes.set_xscale("symlog", linthresh=edge, linscale=1.5)
        far = edge * np.array([3, 10, 100, 1000, 10_000])
        ticks = np.concatenate([-far, edge * np.linspace(-1, 1, 5), far])
        left, right = axes.get_xlim()
        ticks = ticks[(ticks >= left) & (ticks <= right)]
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        unit += f" (logarithmic beyond ±{edge:g})"
    axes.set_xlabel(unit)


def _download_edges(chunks: ChunkInfo) -> np.ndarray:
    """When each download began, and when the last one was over."""
    return np.append(0, np.cumsum(chunks.delay + chunks.sleep))


def _plot_bitrates(by_style: dict[int, ChunkInfo], axes: "Axes") -> None:
    first = next(iter(by_style.values()))
    axes.stairs(first.size * 8e-6 / first.delay, _download_edges(first), color="#dddddd", fill=True)
    for style, chunks in by_style.items():
        color, _ = line_style(style)
        edges, width = _download_edges(chunks), 1.2 if style else 2.6
        axes.stairs(chunks.bitrate, edges, color=color, baseline=None, linewidth=width)
    axes.set_xlabel("seconds")


def _plot_buffers(by_style: dict[int, ChunkInfo], axes: "Axes") -> None:
    for style, chunks in by_style.items():
        color, _ = line_style(style)
        starts = _download_edges(chunks)[:-1]
        ends = starts + chunks.delay
        at_start = np.append(0, chunks.buffer[:-1])
        drained = np.maximum(at_start - chunks.delay, 0)
        times = np.column_stack([starts, ends - chunks.stall, ends, ends])
        buffers = np.column_stack([at_start, drained, drained, chunks.buffer + chunks.sleep])
        axes.plot(times.ravel(), buffers.ravel(), color=color, linewidth=1 if style else 2.2)
        for end, stall in zip(ends, chunks.stall, strict=True):
            if stall > 0:
                axes.axvspan(end - stall, end, color=color, alpha=0.15, linewidth=0)
    axes.set_xlabel("seconds")
