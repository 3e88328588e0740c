"""A model and its data by name, in a form that a run can record."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from torch import nn

from surefoot.base.errors import InputError
from surefoot.base.paths import user_path, wrap_read_error
from surefoot.base.user_code import importable_name, is_code_name
from surefoot.pruning.sources import arrays, folders, models
from surefoot.pruning.sources.preprocessing import Batch, Preprocessing
from surefoot.runs.folder import Record


class JobInputs(NamedTuple):
    model: nn.Module
    batches: Iterable[Batch]
    validation: Iterable[Batch] | None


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

    def open(self, seed: int) -> JobInputs:
        data = _existing_path(self.data)
        validation = _existing_path(self.validation) if self.validation else None
        loaded = models.load(self.model, self.weights)
        preprocessing = Preprocessing(
            mean=tuple(self.mean),
            std=tuple(self.std),
            size=self.size,
            resize=self.resize,
            gray=self.gray,
        ).with_default(loaded.processor)
        paths = [data] if validation is None else [data, validation]
        classes = folders.class_indices(paths, loaded.labels)

        def loader(path: Path) -> Iterable[Batch]:
            if path.is_dir():
                return folders.ImageFolder(path, preprocessing, classes, seed)
            return arrays.read_npz(path, preprocessing, seed)

        return JobInputs(loaded.model, loader(data), loader(validation) if validation else None)

    def to_json(self) -> Record:
        """The fields, with absolute paths, so that a run can be resumed from any folder."""
        record = dataclasses.asdict(self)
        for name in ("weights", "data", "validation"):
            if record[name]:
                record[name] = str(user_path(record[name]).resolve())
        if is_code_name(self.model):
            record["model"] = importable_name(self.model)
        elif user_path(self.model).is_dir():
            record["model"] = str(user_path(self.model).resolve())
        return record


def _existing_path(name: str) -> Path:
    path = user_path(name)
    with wrap_read_error(path):
        try:
            path.stat()
        except FileNotFoundError:
            raise InputError(f"There is no file or folder {path}.") from None
    return path
