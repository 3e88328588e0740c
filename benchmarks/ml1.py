"""Meta-World's ML1 reach, which needs a set-up of its own: `make bench-ml1`."""

from collections.abc import Iterator

import numpy as np

from harness import Bench, Row, main, seeds


def reach(bench: Bench) -> Iterator[Row]:
    yield "Start", "Training steps", "Success before adapting, by seed", "After one update"
    adapt = [{"updates": 1, "tasks": 5 if bench.quick else 20, "episodes": 4}]
    job = {"family": "Meta-World/ML1-reach-v3", "adapt": adapt, "score": "success_rates"}
    job |= {"share": 0.1} if bench.quick else {}
    starts, chosen = ("meta", "multi-task"), seeds(bench, 1)
    jobs = [job | {"start": start, "seed": seed} for start in starts for seed in chosen]
    results = iter(bench.scores("meta_runs.scores", jobs))
    for start in starts:
        runs = [next(results) for _ in chosen]
        rates = np.array([run["returns"][0] for run in runs]).T
        cells = [", ".join(f"{rate:.0%}" for rate in each) for each in rates]
        yield start, f"{runs[0]['steps'] / 1e6:.1f}M", *cells


if __name__ == "__main__":
    main("ml1", __doc__, {"reach": reach})
