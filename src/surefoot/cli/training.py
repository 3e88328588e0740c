"""Training one seed, or several into one folder."""

import dataclasses
import shlex
from pathlib import Path
from typing import Any

from surefoot import api
from surefoot.base.checks import whole_number
from surefoot.base.console import log_message
from surefoot.cli.common import Output, Pairs, RunCommand
from surefoot.cli.summary import describe_run, describe_runs
from surefoot.runs.folder import new_folder
from surefoot.runs.spec import RunSpec


@dataclasses.dataclass(frozen=True, kw_only=True)
class Training(RunCommand):
    """The flags that `train` and `meta-train` share."""

    seed: int = 0
    """The random seed. One seed gives one result on a CPU."""
    seeds: int = 1
    """Train this many seeds, from --seed upward, each into OUT/seed-N."""
    out: Path | None = None
    """A new or empty folder for the run. The default is a numbered one in runs."""
    init: Path | None = None
    """A run or a policy file to start from."""
    env_kwargs: Pairs = ()
    """Keyword arguments for making the environment."""
    network: str | None = None
    """Your own Equinox network, as file.py:name."""
    optimizer: str | None = None
    """An Optax optimiser or a function of the learning rate, such as optax:adamw."""

    def train(self, spec: RunSpec, inputs: dict[str, Any], **options: object) -> Output:
        """`options` are the inputs that a resumed run takes too."""
        seeds = range(spec.seed, spec.seed + whole_number("seeds", self.seeds, least=1))
        with new_folder(self.out, spec.label) as out:
            method = api.KINDS[spec.kind].method
            if len(seeds) == 1:
                result = method.start(spec, out, callback=self.callback, **inputs, **options)  # type: ignore[arg-type]
                return describe_run(result.summary)
            # Every folder first, so that `resume OUT` knows of the seeds that had not started.
            callback, paths = (
                method.load_callback(self.callback),
                [out / f"seed-{n}" for n in seeds],
            )
            for seed, path in zip(seeds, paths, strict=True):
                method.prepare(spec.replace(seed=seed), path, **inputs)
        try:
            results = [method.resume(path, callback=callback, **options) for path in paths]  # type: ignore[arg-type]
        except (KeyboardInterrupt, SystemExit):
            log_message(f"For all the seeds: surefoot resume {shlex.quote(str(out))}")
            raise
        return describe_runs(out, [result.summary for result in results])
