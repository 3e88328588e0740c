"""The reports on training a controller, and on adapting one."""

import dataclasses

from surefoot.runs.report import Chart, Column, Report, first
from surefoot.streaming.spec import StreamAdaptSpec, StreamSpec

_COLUMNS = [
    Column("Seconds", "seconds"),
    Column("First validation", "eval_qoe", first),
    Column("Best validation", "eval_qoe"),
]
REPORT: Report[StreamSpec | StreamAdaptSpec] = Report(
    spec=StreamSpec,
    title="Training a bitrate controller on {}",
    note="These are simulator scores. To compare controllers: surefoot stream evaluate",
    columns=[Column("Steps", "step"), *_COLUMNS],
    results=[
        Chart(
            "eval_qoe", "Validation QoE", "On held-out traces. The best of the last tenth is kept."
        ),
        Chart("reward", "Training reward", "QoE over the top quality, with sampled levels."),
    ],
    diagnostics=[
        Chart("entropy", "Entropy", "Its weight is adjusted so that it falls linearly."),
        Chart("value_loss", "Value loss", "Half the critic's squared error."),
        Chart("kl", "KL divergence", "How far each update moves the policy."),
        Chart("step_kl", "Inner step", "How far MAML's inner step moves the policy, in KL."),
    ],
)
ADAPT_REPORT = dataclasses.replace(
    REPORT,
    spec=StreamAdaptSpec,
    title="Adapting a bitrate controller on {}",
    x="updates",
    columns=[Column("Updates", "step"), *_COLUMNS],
    results=[Chart("eval_qoe", "Cross-validated QoE", "The update with the surest gain is kept.")],
)
