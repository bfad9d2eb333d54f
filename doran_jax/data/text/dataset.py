"""A run's text: which rows it trains on, which are held out, and what is worth saying about them."""

import array
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from doran_jax.config import DataConfig, Template
from doran_jax.data import splits, subsets
from doran_jax.data.row_notes import RowNotes
from doran_jax.data.text import sources
from doran_jax.data.text.chat import ChatTemplate
from doran_jax.data.text.choices import choices
from doran_jax.data.text.columns import Columns
from doran_jax.data.text.reader import MOST_LABELS, Reader
from doran_jax.data.text.records import Record
from doran_jax.data.text.sources import TextSource
from doran_jax.errors import UserError, require

SURVEYED_ROWS = 1000
DEFAULT_TEMPLATES: dict[str, Template] = {"instruction": "alpaca", "label": "alpaca"}
"""For a model that has no chat template. Other rows are plain."""

Tasks = dict[str, Iterable[Record]]


def label_words(labels: Sequence[str]) -> dict[str, str]:
    """What the model is taught to say for each label: `card_arrival` is two words that it knows, not four pieces."""
    words = [label.replace("_", " ").strip() for label in labels]
    are_distinct = len(set(words) - {""}) == len(labels)
    return dict(zip(labels, words if are_distinct else labels, strict=True))


def holds_pairs(config: DataConfig, source: str, role: str) -> bool:
    first = next(_surveyed(config, source, role, RowNotes(config.skip_bad_rows)), None)
    return bool(first and first.rejected)


def _surveyed(config: DataConfig, source: str, role: str, notes: RowNotes) -> Iterator[Record]:
    if source == sources.COMMONSENSE:  # So that a plan downloads nothing.
        return iter([Record(source, "instruction", "")])
    reader = Reader(Columns(config.column_names), notes, config.encoding)
    return itertools.chain(*TextSource(source).tasks(role, reader).values())


def survey(config: DataConfig, source: str, role: str, tokenizer: Any) -> dict[str, Any]:
    """The template that a source's rows call for, their labels if they have any, and whether they are pairs."""
    notes = RowNotes(config.skip_bad_rows)
    records = _surveyed(config, source, role, notes)
    top = list(itertools.islice(records, SURVEYED_ROWS))
    if not top:
        notes.require_no_bad_rows()
    require(top, f"{source} has no row that can be used.")
    shape, chat = top[0].shape, ChatTemplate(tokenizer)
    has_template = bool(tokenizer.chat_template)
    texts = [record.response if shape == "text" else record.request for record in top if not record.history]
    laid_out = has_template and 2 * sum(map(chat.is_laid_out, texts)) > len(top)
    is_chat = len(texts) < len(top) or (has_template and shape != "text")
    template = config.template or (
        "plain" if laid_out else "chat" if is_chat else DEFAULT_TEMPLATES.get(shape, "plain")
    )
    metadata: dict[str, Any] = {"template": template} | ({"laid_out": True} if laid_out and template == "plain" else {})
    if top[0].rejected:
        metadata["pairs"] = True
    if shape == "label":
        labels = sorted({record.answer for record in itertools.chain(top, records)})
        require(
            1 < len(labels) <= MOST_LABELS,
            f"{source}: a classifier takes 2 to {MOST_LABELS:,} labels, not {len(labels):,}. For free answers, give "
            "--data.columns prompt=YOURS completion=YOURS. To model the text alone, give --data.columns label=.",
        )
        metadata["labels"] = labels
    return metadata


class TextDataset:
    """Sources are read again at each use, rather than held."""

    def __init__(self, config: DataConfig, seed: int, labels: Sequence[str], is_stored: bool, has_pairs: bool) -> None:
        """A stored run with no `labels` is not a classifier, whatever columns its files have. So too for pairs."""
        self.config, self.seed, self.words = config, seed, label_words(labels)
        self.has_pairs = has_pairs
        self.notes = RowNotes(config.skip_bad_rows)
        unread = ["label"] * (not labels) + ["chosen"] * (not has_pairs) if is_stored else []
        self.columns = Columns(dict.fromkeys(unread, "") | config.column_names)
        self.source = functools.cache(TextSource)
        self._is_training = False
        self._trained_keys: array.array[int] | None = None

    def training_records(self) -> Iterator[Record]:
        self._is_training = True
        self._trained_keys = keys = array.array("q")
        for record in self._training_records(self.notes):
            require(bool(record.rejected) == self.has_pairs, f"{record.where}: pairs and other rows are mixed.")
            keys.append(record.prompt_key)
            yield record

    def held_out_tasks(self, source: str) -> Tasks:
        return self._tasks(source, "test", self.notes)

    def validation_split(self) -> Tasks | None:
        return self._tasks(self._train, "validation", self.notes) if self._has_validation_split else None

    def validation_tasks(self) -> Tasks:
        """For `--data.validate`."""
        return self.validation_split() or self._subset(lambda labels, aside: aside, self.notes)

    def count_trained(self, records: Sequence[Record]) -> int | None:
        """How many have the prompt of a training row. None if the training data is not at hand."""
        if self._trained_keys is None:
            if not self.config.train or sources.needs_download(self._train):
                return None
            try:
                self._trained_keys = array.array("q", (r.prompt_key for r in self._training_records(RowNotes(True))))
            except UserError:  # A run is often evaluated away from its training data.
                return None
        return int(np.isin([record.prompt_key for record in records], self._trained_keys).sum())

    def lines(self) -> list[str]:
        unread = self.source(self._train).unread_files() if self._is_training else []
        unread = [file for file in unread if file != self.config.eval]
        lines = [f"Not read, as they are named for no split: {', '.join(unread[:10])}."] if unread else []
        if self.has_pairs and self._is_training:
            lines += ["Tuning on preference pairs with DPO. To read other columns, give --data.columns chosen=."]
        if self.words and self._is_training:
            label, words = next(iter(self.words.items()))
            lines += [
                f"Classifying into {len(self.words)} labels, taught as words: {label!r} is {words!r}. "
                "To model the text alone, give --data.columns label=."
            ]
        return lines + self.notes.lines()

    @property
    def _train(self) -> str:
        return str(self.config.train)

    @property
    def _has_validation_split(self) -> bool:
        return splits.tuning_roles(self.source(self._train).split_names, self.config.spares_test) is not None

    def _training_records(self, notes: RowNotes) -> Iterator[Record]:
        sets_aside = self.config.validate and not self._has_validation_split

        def choose(labels: list[str], aside: np.ndarray) -> np.ndarray:
            return subsets.training_part(labels, ~aside if sets_aside else None, self.config.fraction, self.seed)

        is_whole = not sets_aside and self.config.fraction == 1
        tasks = self._tasks(self._train, "train", notes) if is_whole else self._subset(choose, notes)
        return itertools.chain(*tasks.values())

    def _subset(self, choose: Callable[[list[str], np.ndarray], np.ndarray], notes: RowNotes) -> Tasks:
        """`choose` takes a task's classes and a mask of its validation part. A row's class is its choice or label."""
        labels: dict[str, list[str]] = {}
        keys: dict[str, list[int]] = {}
        for task, records in self._tasks(self._train, "train", notes).items():
            labels[task], keys[task] = [], []
            for record in records:
                labels[task].append(record.answer if record.shape == "label" or choices(record) else "")
                keys[task].append(record.prompt_key)
        aside = np.concatenate([np.array(keys[t])[subsets.validation_part(labels[t], keys[t])] for t in keys])
        return {
            task: itertools.compress(records, choose(labels[task], np.isin(keys[task], aside)))
            for task, records in self._tasks(self._train, "train", notes).items()
        }

    def _tasks(self, source: str, role: str, notes: RowNotes) -> Tasks:
        is_other_data = bool(self.config.train) and source != self.config.train
        tasks = self.source(source).tasks(role, Reader(self.columns, notes, self.config.encoding, is_other_data))
        return {task: self._with_label_words(records, notes) for task, records in tasks.items()}

    def _with_label_words(self, records: Iterable[Record], notes: RowNotes) -> Iterator[Record]:
        for record in records:
            if record.shape != "label":
                is_misplaced = record.rejected and not self.has_pairs
                require(not is_misplaced, f"{record.where} is a preference pair, and this run was not tuned on pairs.")
                if record.answer and not choices(record):
                    notes.unused_columns[self.columns.mapping.get("answer", "answer")] = None
                yield record
            elif record.answer in self.words:
                yield dataclasses.replace(record, response=self.words[record.answer])
            else:
                notes.add_bad(record.where, f"training did not have the label {record.answer[:100]!r}.")
