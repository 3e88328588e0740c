"""A model and its data by name, in a form that a run can record."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from surefoot.base.errors import InputError
from surefoot.base.user_code import importable_name, is_code_name
from surefoot.pruning.sources import arrays, folders, models
from surefoot.pruning.sources.preprocessing import Preprocessing


@dataclass(frozen=True, kw_only=True)
class Sources:
    model: str
    weights: str | None
    data: str
    validation: str | None
    mean: tuple[float, ...]
    std: tuple[float, ...]
    size: int | None
    resize: int | None
    gray: bool

    def open(self, seed: int) -> dict[str, Any]:
        """The `model`, `batches` and `validation` of a job."""
        paths = {"batches": self.data, "validation": self.validation}
        for path in paths.values():
            if path is not None and not Path(path).exists():
                raise InputError(f"There is no file or folder {path}.")
        loaded = models.load(self.model, self.weights)
        stated = Preprocessing(tuple(self.mean), tuple(self.std), self.size, self.resize, self.gray)
        preprocessing = stated.or_else(loaded.processor)
        opened: dict[str, Any] = {"model": loaded.model, "validation": None}
        classes = folders.class_numbers([Path(p) for p in paths.values() if p], loaded.labels)
        for name, path in paths.items():
            if path and Path(path).is_dir():
                opened[name] = folders.Folder(Path(path), preprocessing, classes, seed)
            elif path:
                opened[name] = arrays.read(Path(path), preprocessing, seed)
        return opened

    def to_json(self) -> dict[str, Any]:
        """With names that hold from any folder."""
        paths = {name: getattr(self, name) for name in ("weights", "data", "validation")}
        if Path(self.model).is_dir():
            paths["model"] = self.model
        named = {"model": importable_name(self.model)} if is_code_name(self.model) else {}
        whole = {name: str(Path(path).resolve()) for name, path in paths.items() if path}
        return dataclasses.asdict(self) | named | whole
