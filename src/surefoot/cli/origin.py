"""Where a saved policy came from, as the commands that play it need to know."""

from pathlib import Path
from typing import Any, NamedTuple, Self

from surefoot.base.arguments import arguments_from_json
from surefoot.base.errors import InputError
from surefoot.base.user_code import recorded
from surefoot.envs.task_distribution import TaskDistribution
from surefoot.meta.job import recorded_family
from surefoot.ppo.job import KIND, read_job_record
from surefoot.runs.folder import Record, read_record
from surefoot.runs.kinds import check_product, find_kind


class Origin(NamedTuple):
    path: Path
    record: Record | None
    """None for a policy file."""

    @classmethod
    def of(cls, path: Path) -> Self:
        if path.is_file():
            return cls(path, None)
        name = read_record(path)["kind"]
        check_product(find_kind(name, path), path, "policy")
        record = read_job_record(path) if name == KIND else read_record(path, ["env", "network"])
        return cls(path, record)

    def network(self, given: str | None) -> Any:
        return recorded(self.record and self.record["network"], given, "network")  # type: ignore[arg-type]

    def family(self, env: str | None, kwargs: dict[str, Any]) -> TaskDistribution:
        """`env`; or else the run's own environment, with `kwargs` added to its arguments."""
        if env is not None:
            return TaskDistribution.of(env, kwargs)
        if self.record is None:
            raise InputError(
                f"{self.path} is a policy alone, which names no environment. Add --env."
            )
        merged = arguments_from_json(self.record["env"]["kwargs"] or {}) | kwargs
        return recorded_family(self.record, None, merged or None)
