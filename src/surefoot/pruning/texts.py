"""From a file of texts to batches of tokens, for a Hugging Face model."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from surefoot.base.checks import require
from surefoot.base.console import log_message
from surefoot.base.errors import InputError
from surefoot.base.seeds import rng_for
from surefoot.base.text import format_count
from surefoot.pruning import text_files
from surefoot.pruning.objectives import IGNORE_INDEX
from surefoot.pruning.spec import Sources
from surefoot.pruning.text_files import Table

MAX_TEXTS = 20_000
MAX_CHARACTERS = 4_000_000
"""Of a language model's .txt file."""
MAX_LENGTH, WINDOW = 512, 256
BATCH_SIZE = 64

Encoded = dict[str, list[Any]]
"""For each input of the model, and any labels, a row for each sample."""


@dataclass(frozen=True)
class TextReader:
    model: Any
    tokenizer: Any
    sources: Sources
    seed: int

    def read(self, path: Path) -> list[dict[str, Tensor]]:
        is_running_text = path.suffix.lower() == ".txt" and self.model.can_generate()
        if path.suffix.lower() == ".txt" and (
            self.sources.text_column or self.sources.label_column
        ):
            raise InputError(f"{path} has no columns. If it is a table, name it .csv or .tsv.")
        encoded = self._windows(path) if is_running_text else self._rows(path)
        starts = range(0, len(encoded["input_ids"]), BATCH_SIZE)
        return [
            {name: self._padded(name, rows[i : i + BATCH_SIZE]) for name, rows in encoded.items()}
            for i in starts
        ]

    def _max_length(self, default: int) -> int:
        positions = getattr(self.model.config, "max_position_embeddings", None) or 1 << 30
        limit, asked = min(self.tokenizer.model_max_length, positions), self.sources.max_length
        fits = asked is None or 4 <= asked <= limit
        require(fits, "max_length", asked, f"be from 4 to the model's {limit:,}", min(limit, 128))
        return asked or min(limit, default)

    def _windows(self, path: Path) -> Encoded:
        text, length = text_files.read_text(path), self._max_length(WINDOW)
        if len(text) > MAX_CHARACTERS:
            log_message(f"Only the first {MAX_CHARACTERS:,} characters of {path} are used.")
        ids = self.tokenizer(text[:MAX_CHARACTERS], add_special_tokens=False, verbose=False)
        # Some models expect a first token of their own.
        start = self.tokenizer("")["input_ids"][:1]
        step, tokens = length - len(start), ids["input_ids"]
        windows = [start + tokens[i : i + step] for i in range(0, len(tokens) - 1, step)]
        log_message(f"{path}: {format_count(len(windows), 'window')} of up to {length} tokens.")
        return {"input_ids": windows, "attention_mask": [[1] * len(each) for each in windows]}

    def _rows(self, path: Path) -> Encoded:
        asked, asked_label = self.sources.text_column, self.sources.label_column
        named = [*asked, *filter(None, [asked_label])]
        table = text_files.read_table(path, named, self._is_label)
        texts, label = text_files.choose_columns(table, asked, asked_label, self._is_label)
        if label is not None and not self._labels:
            if asked_label:
                raise InputError(
                    f"A {type(self.model).__name__} has no classes for --label-column."
                )
            label = None
        rows = rng_for(self.seed, "texts").permutation(len(table.lines))[:MAX_TEXTS].tolist()
        parts = [[self._text(table, name, row) for row in rows] for name in texts]
        is_split = isinstance(parts[0][0], list)
        if any(isinstance(text, list) != is_split for part in parts for text in part):
            raise InputError(f"{path} mixes whole texts with lists of words. Give one kind.")
        length = self._max_length(MAX_LENGTH)
        is_chat = texts[0].lower() == "messages"
        options = {"is_split_into_words": is_split, "add_special_tokens": not is_chat}
        found = self.tokenizer(*parts, truncation=True, max_length=length, **options)
        encoded = {name: list(values) for name, values in found.items()}
        encoded.setdefault("attention_mask", [[1] * len(ids) for ids in encoded["input_ids"]])
        if label is not None:
            word_ids = [found.word_ids(i) if is_split else None for i in range(len(rows))]
            triples = zip(rows, parts[0], word_ids, strict=True)
            encoded["labels"] = [self._sample_labels(table, label, *each) for each in triples]

        said = [f"{format_count(len(rows), 'text')} from {' and '.join(map(repr, texts))}"]
        said[0] += f", drawn from {len(table.lines):,}" if len(rows) < len(table.lines) else ""
        said.append("no labels" if label is None else f"labels from {label!r}")
        if unused := [name for name in table.columns if name not in (*texts, label)]:
            said.append(f"unused: {', '.join(map(repr, unused[:6]))}")
        if cut := sum(len(ids) >= length for ids in encoded["input_ids"]):
            said.append(f"{cut:,} end at --max-length {length}")
        log_message(f"{path}: {'; '.join(said)}.")
        return encoded

    def _text(self, table: Table, column: str, row: int) -> str | list[str]:
        cell, where = table.columns[column][row], f"{table.path}, line {table.lines[row]}"
        if isinstance(cell, list) and cell and all(isinstance(item, dict) for item in cell):
            try:
                return self.tokenizer.apply_chat_template(cell, tokenize=False)
            except Exception as error:  # A template raises what it likes.
                raise InputError(f"{where}: the model's chat template fails: {error}") from None
        if isinstance(cell, list) and cell and all(isinstance(item, str) for item in cell):
            return cell
        if not isinstance(cell, str) or not cell.strip():
            raise InputError(f"{where}: {column!r} must hold a text, and is {cell!r:.80}.")
        return cell

    @cached_property
    def _labels(self) -> dict[str, int]:
        """The model's classes by lower-case name; none unless it is a classifier."""
        config = self.model.config
        is_classifier = (
            type(self.model).__name__.endswith("Classification") and config.num_labels > 1
        )
        return (
            {name.lower(): int(i) for i, name in config.id2label.items()} if is_classifier else {}
        )

    def _class_of(self, cell: object) -> int | None:
        text, labels = str(cell).strip().lower(), self._labels
        if text in labels or (text in ("true", "false") and len(labels) == 2):
            return labels.get(text, int(text == "true"))
        with contextlib.suppress(ValueError):
            number = float(text.replace(",", "."))
            if number == IGNORE_INDEX or (number.is_integer() and 0 <= number < len(labels)):
                return int(number)
        return None

    def _is_label(self, cell: object) -> bool:
        return self._class_of(cell) is not None

    def _sample_labels(
        self, table: Table, column: str, row: int, text: object, word_ids: list[int | None] | None
    ) -> int | list[int]:
        """One class; or for a tagger, each word's at its first token."""
        cell, where = table.columns[column][row], f"{table.path}, line {table.lines[row]}"
        labels = self._labels
        is_tagger = type(self.model).__name__.endswith("TokenClassification")
        if is_tagger and not (
            isinstance(text, list) and isinstance(cell, list) and len(text) == len(cell)
        ):
            raise InputError(
                f"{where}: a tagger needs a list of words, and a list of as many tags."
            )
        classes = []
        for item in cell if is_tagger and isinstance(cell, list) else [cell]:
            if (found := self._class_of(item)) is None:
                raise InputError(
                    f"{where}: the label {item!r:.80} is none of the model's. Give a number from 0 "
                    f"to {len(labels) - 1}, or one of {', '.join(list(labels)[:10])}."
                )
            classes.append(found)
        if word_ids is None or not is_tagger:
            return classes[0]
        pairs = zip(word_ids, [None, *word_ids], strict=False)
        return [
            IGNORE_INDEX if word in (None, last) else classes[word or 0] for word, last in pairs
        ]

    def _padded(self, name: str, rows: Sequence[Any]) -> Tensor:
        if not isinstance(rows[0], list):
            return torch.tensor(rows)
        fill = {"input_ids": self.tokenizer.pad_token_id or 0, "labels": IGNORE_INDEX}.get(name, 0)
        tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
        return pad_sequence(tensors, batch_first=True, padding_value=fill)
