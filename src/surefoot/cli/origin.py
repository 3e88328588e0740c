"""Where a saved policy came from, as the commands that play it need to know."""

from pathlib import Path
from typing import Any, NamedTuple, Self

from surefoot.base.arguments import arguments_from_json
from surefoot.base.errors import InputError
from surefoot.envs.families import Family
from surefoot.meta.job import recorded_family
from surefoot.ppo.job import KIND, read_job_record, recorded
from surefoot.runs.folder import Record, check_has_policy, read_record


class Origin(NamedTuple):
    path: Path
    record: Record | None
    """None for a policy file."""

    @classmethod
    def of(cls, path: Path) -> Self:
        if path.is_file():
            return cls(path, None)
        check_has_policy(path)
        if (kind := read_record(path)["kind"]).startswith("stream"):
            raise InputError(f"{path} is a bitrate controller. See surefoot stream --help.")
        if kind == KIND:
            return cls(path, read_job_record(path))
        return cls(path, read_record(path, ["env", "network"]))

    def network(self, given: str | None) -> Any:
        return recorded(self.record and self.record["network"], given, "network")  # type: ignore[arg-type]

    def family(self, env: str | None, kwargs: dict[str, Any]) -> Family:
        """`env`; or else the run's own environment, with `kwargs` added to its arguments."""
        if env is not None:
            return Family.of(env, kwargs)
        if self.record is None:
            raise InputError(
                f"{self.path} is a policy alone, which names no environment. Add --env."
            )
        merged = arguments_from_json(self.record["env"]["kwargs"] or {}) | kwargs
        return recorded_family(self.record, None, merged or None)
