"""Causal language modelling."""

import functools
import hashlib
import itertools
import logging
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from jaxtyping import Array

from doran_jax.data import subsets
from doran_jax.data.order import sample
from doran_jax.data.text import sources
from doran_jax.data.text.choices import choices
from doran_jax.data.text.corpus import Corpus
from doran_jax.data.text.encoding import Encoder
from doran_jax.data.text.packing import Rows
from doran_jax.data.text.records import TEMPLATES, Record
from doran_jax.errors import UserError, require
from doran_jax.files import write_json
from doran_jax.hub.source import Source
from doran_jax.models.sampling import Decoding
from doran_jax.ops.capacity import device_memory
from doran_jax.tasks import language_evaluation
from doran_jax.tasks.generation import Answer, Generator
from doran_jax.tasks.language_evaluation import Question
from doran_jax.tasks.packed_text import PackedText, entry_log_probs, score
from doran_jax.tasks.resumable import UNSAVED, Resumable
from doran_jax.tasks.task import Evaluation, Task
from doran_jax.trees import Tree

log = logging.getLogger(__name__)

METADATA_FILE = "doran_template.json"


class LanguageTask(Task):
    has_test_split = staticmethod(sources.has_test_split)

    @functools.cached_property
    def metadata(self) -> dict[str, Any]:
        data = self.config.data
        if self.stored_metadata or data.template:
            return self.stored_metadata or {"template": data.template}
        if not data.train and data.eval in (None, "auto"):
            return {"template": "chat" if self.pretrained.source.tokenizer().chat_template else "plain"}
        first = self._first_record(data.train, "train") if data.train else self._first_record(data.eval, "test")
        return {"template": TEMPLATES[first.shape]}

    def check_training_source(self) -> None:
        self._first_record(self.config.data.train, "train")

    def adopt_metadata(self, source: Source, head: dict[str, Any]) -> None:
        if not self.config.data.template:
            self.stored_metadata = source.json(METADATA_FILE) or None

    @property
    def row_length(self) -> int:
        return self.config.data.max_length

    @functools.cached_property
    def encoder(self) -> Encoder:
        tokenizer, vocabulary = self.pretrained.source.tokenizer(), self.pretrained.arch.vocabulary
        return Encoder(tokenizer, self.metadata["template"], self.config.data, vocabulary)

    @functools.cached_property
    def stop_tokens(self) -> list[int]:
        """The token that training ends responses with, and the ones that the checkpoint stops at."""
        listed = (self.pretrained.source.json("generation_config.json") or self.pretrained.config).get("eos_token_id")
        listed = listed if isinstance(listed, list) else [] if listed is None else [listed]
        return list(dict.fromkeys([self.encoder.end_token, *listed]))

    def training_data(self) -> PackedText:
        data, seed = self.config.data, self.config.seed
        sets_aside = data.validate and not sources.validation_split(str(data.train))
        if sets_aside or data.fraction < 1:
            tasks = self._training_subset(lambda labels: subsets.training_part(labels, sets_aside, data.fraction, seed))
        else:
            tasks = self._tasks(data.train, "train")
        corpus = Corpus(self.encoder.encode(itertools.chain(*tasks.values())))
        self._report_overlong(corpus.overlong, "training")
        if not data.template and self.metadata["template"] != "chat" and self.encoder.tokenizer.chat_template:
            log.warning(
                f"Rows are laid out as {self.metadata['template']}. --data.template chat uses this model's own layout."
            )
        return PackedText(corpus, self.encoder.tokenizer)

    def held_out_data(self) -> list[Question] | None:
        data = self.config.data
        if data.validate:
            split = sources.validation_split(str(data.train))
            tasks = self._tasks(data.train, split) if split else self._training_subset(subsets.validation_part)
        elif source := self.held_out_source:
            tasks = self._tasks(source, "test")
        else:
            return None
        questions = language_evaluation.prepare(tasks, self.encoder, self.config.eval.limit, self.config.seed)
        require(questions, f"{data.train} has too few rows to set a tenth aside.")
        self._report_overlong(sum(question.encoded.overlong for question in questions), "evaluation")
        return questions

    def validation_sample(self, held_out: list[Question] | None, size: int) -> list[Question] | None:
        data = self.config.data
        if data.eval and (split := sources.validation_split(str(data.train))):
            held_out = language_evaluation.prepare(self._tasks(data.train, split), self.encoder, size, seed=0)
        return [held_out[index] for index in sample(len(held_out), size, seed=0)] if held_out else None

    def validation_losses(self, params: Tree, sample: list[Question]) -> dict[str, float]:
        scores = score(self.model(), params, language_evaluation.references_of(sample))
        losses = language_evaluation.losses(sample, scores, self.config.data.train_on_prompt)
        return {f"eval_{name}": loss for name, loss in losses.items()}

    def row_digests(self, held_out: list[Question]) -> list[str]:
        return [hashlib.sha256(question.encoded.examples[-1].tokens.data).hexdigest()[:12] for question in held_out]

    @staticmethod
    def loss(model: Any, params: Tree, rows: Rows) -> Array:
        return -(entry_log_probs(model, params, rows) * rows.weights).sum()

    def evaluate(self, params: Tree, held_out: list[Question], resumable: Resumable) -> Evaluation:
        generator = self.generator(params, self.config.eval.batch_size, resumable)
        return language_evaluation.evaluate(generator, held_out, self.config)

    def generator(self, params: Tree, batch_size: int, resumable: Resumable = UNSAVED) -> Generator:
        tokenizer, capacity = self.encoder.tokenizer, device_memory(self.config.compute)
        return Generator(self.model(), params, tokenizer, self.stop_tokens, batch_size, capacity, resumable)

    def generate(
        self, params: Tree, prompts: Sequence[str], decoding: Decoding, batch_size: int, seed: int
    ) -> list[Answer]:
        """Answers prompts, each laid out in the run's template."""
        ids, limit = self.encoder.prompt_ids(prompts), self.pretrained.config.get("max_position_embeddings")
        for number, (prompt, tokens) in enumerate(zip(prompts, ids, strict=True), start=1):
            require(prompt.strip(), f"Prompt {number} is empty.")
            require(not limit or len(tokens) <= limit, f"Prompt {number} has {len(tokens)} tokens, over {limit}.")
        return self.generator(params, batch_size).texts(ids, decoding, seed)

    def export_extras(self, folder: Path) -> dict[str, Any]:
        self.encoder.tokenizer.save_pretrained(folder)
        write_json(folder / METADATA_FILE, self.metadata)
        generation = self.pretrained.source.json("generation_config.json") | {"eos_token_id": self.stop_tokens}
        generation.pop("_from_model_config", None)  # It would let config.json override the stop tokens.
        write_json(folder / "generation_config.json", generation)
        return {}

    def _tasks(self, source: str | None, split: str) -> dict[str, Iterable[Record]]:
        if source is None or source == "auto":
            raise UserError("There is no data to read. Give --data.train, or --data to evaluate.")
        return sources.text_tasks(source, split, dict(pair.split("=", 1) for pair in self.config.data.columns))

    def _first_record(self, source: str | None, split: str) -> Record:
        return next(itertools.chain(*self._tasks(source, split).values()))

    def _training_subset(self, choose: Callable[[list[str]], Iterable[bool]]) -> dict[str, Iterable[Record]]:
        """Reads each task twice rather than hold it. A row's class is its answer, if it is multiple choice."""
        labelled, tasks = (self._tasks(self.config.data.train, "train") for _ in range(2))
        masks = (choose([r.answer if choices(r) else "" for r in rows]) for rows in labelled.values())
        return {task: itertools.compress(rows, mask) for (task, rows), mask in zip(tasks.items(), masks, strict=True)}

    def _report_overlong(self, count: int, kind: str) -> None:
        if count:
            log.warning(
                f"{count} {kind} rows exceed --data.max-length {self.config.data.max_length}: "
                "prompts were shortened in the middle, and plain text was split. No response was cut."
            )
