"""`run.json`: everything that defines a run, as a typed record."""

import contextlib
import dataclasses
import platform
from collections.abc import Mapping
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import msgspec

from surefoot.base.checks import Config, check_names, whole_number
from surefoot.base.user_code import UNNAMED, code_name
from surefoot.runs.files import CorruptFileError
from surefoot.runs.folder import RECORD, Record, read_record

_LIBRARIES = ("surefoot", "jax", "equinox", "optax", "gymnasium", "numpy", "scipy")


def library_versions(*more: str) -> dict[str, str]:
    return dict(_installed_versions(*more))


@cache
def _installed_versions(*more: str) -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in (*_LIBRARIES, *more):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


class RunSpec(msgspec.Struct, kw_only=True, frozen=True):
    """Each kind of run adds its own fields. Users' code appears by name, or as `UNNAMED`."""

    kind: ClassVar[str]
    lengths: ClassVar[tuple[str, ...]] = ()
    """The fields that `resume` may set to a new total."""
    code: ClassVar[tuple[str, ...]] = ()
    """The fields that name users' code, which `resume` may be given again."""

    seed: int
    fingerprint: str | None = None
    """Of the inputs that the other fields cannot spell out, such as a lambda or a data set."""
    versions: dict[str, str] = msgspec.field(default_factory=dict)
    resolved: dict[str, Any] = msgspec.field(default_factory=dict)
    """What the settings that were left open came to when the run began. Only reports read it."""

    @property
    def label(self) -> str:
        """What the run works on, for titles."""
        raise NotImplementedError

    def replace(self, **changes: object) -> Self:
        return msgspec.structs.replace(self, **changes)

    def resolving(self, **values: object) -> Self:
        """With these as `resolved`. A setting that has no one value is given a few words."""
        return self.replace(resolved=values)

    def with_overrides(self, overrides: Mapping[str, object]) -> Self:
        """With what a resumed run remembers: a new length, and the names of code that moved."""
        changes: dict[str, object] = {}
        for name, value in overrides.items():
            if name in self.lengths:
                changes[name] = whole_number(name, value, least=1)
            elif name in self.code and code_name(value) != UNNAMED:
                changes[name] = code_name(value)
        return self.replace(**changes)

    def with_settings(self, settings: Mapping[str, object]) -> Self:
        """With `settings` changed in its config, for one call of `resume`."""
        config = msgspec.structs.asdict(self)["config"]
        check_names(settings, config.names(), where=f"A run of the kind {self.kind!r}")
        return self.replace(config=dataclasses.replace(config, **settings))

    def settings(self) -> dict[str, object]:
        """All that defines the run but its seed. Reports average the runs that agree on this."""
        found: dict[str, object] = {}
        for name, value in msgspec.structs.asdict(self).items():
            if isinstance(value, Config):
                found = dataclasses.asdict(value) | found
            elif name not in ("seed", "versions", "resolved"):
                found[name] = value
        return found

    def to_record(self) -> Record:
        fields = msgspec.to_builtins(self)
        return {"kind": self.kind} | fields | {"versions": self.versions or library_versions()}


Spec = TypeVar("Spec", bound=RunSpec)


def read_spec(path: Path, spec_type: type[Spec]) -> Spec:
    """The spec of the run in `path`. Users may edit the file, so every field is checked."""
    record = read_record(path)
    try:
        spec = msgspec.convert(record, spec_type, strict=False)
    except msgspec.ValidationError as error:
        raise CorruptFileError(path / RECORD, error) from None
    for name, value in msgspec.structs.asdict(spec).items():
        if isinstance(value, Config):
            check_names(record.get(name, ()), value.names(), where=f"The {name} in {RECORD}")
    return spec
