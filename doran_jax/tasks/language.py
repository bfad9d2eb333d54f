"""Causal language modelling."""

import functools
import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Array

from doran_jax.data import splits, subsets
from doran_jax.data.order import sample
from doran_jax.data.row_notes import RowNotes
from doran_jax.data.text.corpus import Corpus
from doran_jax.data.text.dataset import TextDataset, survey
from doran_jax.data.text.encoding import Encoder
from doran_jax.data.text.packing import Rows
from doran_jax.data.text.records import Record
from doran_jax.data.text.sources import TextSource
from doran_jax.data.text.templates import as_chat_template
from doran_jax.data.text.tokenizer_files import TOKENIZER_FILES, copy_tokenizer
from doran_jax.data.text.unlabelled import NewRow, read_new_rows
from doran_jax.errors import UserError, require
from doran_jax.files import write_json
from doran_jax.hub.source import Source
from doran_jax.models.sampling import Decoding
from doran_jax.ops.capacity import device_memory
from doran_jax.tasks import class_scores, language_evaluation
from doran_jax.tasks.generation import Answer, Generator
from doran_jax.tasks.label_scoring import label_log_probs
from doran_jax.tasks.packed_text import PackedText, entry_log_probs, score
from doran_jax.tasks.questions import Question, each_turn, prepare
from doran_jax.tasks.resumable import UNSAVED, Resumable
from doran_jax.tasks.task import Evaluation, Task
from doran_jax.trees import Tree

log = logging.getLogger(__name__)

METADATA_FILE = "doran_template.json"
ADDED_COLUMNS = ("prediction", "probability", "top", "error")


class LanguageTask(Task):
    _overlap_lines: Sequence[str] = ()

    @staticmethod
    def has_test_split(source: str) -> bool:
        return splits.find_split("test", TextSource(source).split_names) is not None

    @functools.cached_property
    def metadata(self) -> dict[str, Any]:
        data, stored = self.config.data, self.stored_metadata or {}
        if stored and ("labels" in stored or not data.column_names.get("label")):
            return stored
        if data.train and not stored:
            return survey(data, data.train, "train", self._tokenizer)
        if source := self.held_out_source:
            return survey(data, source, "test", self._tokenizer) | stored
        return stored or {"template": data.template or ("chat" if self._tokenizer.chat_template else "plain")}

    @property
    def labels(self) -> list[str]:
        """Of a classifier."""
        return self.metadata.get("labels", [])

    def check_training_source(self) -> None:
        _ = self.metadata

    def adopt_metadata(self, source: Source, head: dict[str, Any]) -> None:
        if not self.config.data.template:
            self.stored_metadata = source.json(METADATA_FILE) or None

    @property
    def row_length(self) -> int:
        return self.config.data.max_length

    @functools.cached_property
    def _tokenizer(self) -> Any:
        return self.pretrained.source.tokenizer()

    @functools.cached_property
    def encoder(self) -> Encoder:
        template, laid_out = self.metadata["template"], self.metadata.get("laid_out", False)
        return Encoder(self._tokenizer, template, self.config.data, self.pretrained.arch.vocabulary, laid_out)

    @functools.cached_property
    def dataset(self) -> TextDataset:
        return TextDataset(
            self.config.data, self.config.seed, self.labels, bool(self.stored_metadata), self.has_reference
        )

    @functools.cached_property
    def stop_tokens(self) -> list[int]:
        """The token that training ends responses with, and the ones that the checkpoint stops at."""
        listed = self.pretrained.source.json("generation_config.json").get(
            "eos_token_id", self.pretrained.setting("eos_token_id")
        )
        listed = listed if isinstance(listed, list) else [] if listed is None else [listed]
        return list(dict.fromkeys([self.encoder.end_token, *listed]))

    def _read_training_data(self) -> PackedText:
        corpus = Corpus(self.encoder.encode(self.dataset.training_records(), self.dataset.notes))
        require(len(corpus), "\n".join([f"{self.config.data.train} has no row that can be used.", *self.data_notes()]))
        return self._packed(corpus)

    def _packed(self, corpus: Corpus) -> PackedText:
        return PackedText(corpus, self._tokenizer, self.pretrained.arch.shares_prefixes)

    def held_out_data(self) -> list[Question] | None:
        if self.config.data.validate:
            tasks, lack = (
                self.dataset.validation_tasks(),
                f"{self.config.data.train} has too few rows to set a tenth aside.",
            )
        elif source := self.held_out_source:
            tasks, lack = self.dataset.held_out_tasks(source), f"{source} has no row that can be used."
        else:
            return None
        questions = prepare(tasks, self.encoder, self.config.eval.limit, self.config.seed, self.dataset.notes)
        require(questions, "\n".join([lack, *self.dataset.notes.lines()]))
        language_evaluation.answer_pattern(questions, self.config.eval)
        self._overlap_lines = subsets.overlap_note(self._overlap(questions), len(questions), "prompts")
        return questions

    def data_notes(self) -> list[str]:
        return [*self.dataset.lines(), *self._overlap_lines]

    def _overlap(self, questions: list[Question]) -> int | None:
        return self.dataset.count_trained([question.record for question in questions])

    def validation_sample(self, held_out: list[Question] | None, size: int) -> list[Question] | None:
        data = self.config.data
        if data.eval and not data.validate and (tasks := self.dataset.validation_split()):
            held_out = prepare(tasks, self.encoder, size, 0, self.dataset.notes)
        return [held_out[index] for index in sample(len(held_out), size, seed=0)] if held_out else None

    def validation_losses(self, params: Tree, sample: list[Question]) -> dict[str, float]:
        scores = score(self.model(), params, language_evaluation.references_of(sample))
        losses = language_evaluation.losses(sample, scores, self.config.data.train_on_prompt)
        return {f"eval_{name}": loss for name, loss in losses.items()}

    def row_digests(self, held_out: list[Question]) -> list[str]:
        return [hashlib.sha256(question.encoded.examples[-1].tokens.data).hexdigest()[:12] for question in held_out]

    @staticmethod
    def loss(model: Any, params: Tree, rows: Rows) -> tuple[Array, dict[str, Array]]:
        return -(entry_log_probs(model, params, rows) * rows.weights).sum(), {}

    def evaluate(self, params: Tree, held_out: list[Question], resumable: Resumable) -> Evaluation:
        config, references = self.config.eval, language_evaluation.references_of(held_out)
        scores_choices = "likelihood" in config.protocols and not config.loss_only
        choices = [choice for q in held_out for choice in q.choices.values() if scores_choices]
        # One pass scores both, and a choice costs only the tokens in which it differs from the reference.
        log_probs = score(self.model(), params, references + choices, resumable)
        results: dict[str, Any] = language_evaluation.losses(held_out, log_probs, self.config.data.train_on_prompt)
        results |= {"examples": len(held_out), "overlap": self._overlap(held_out)}
        resumable.save_results(results)

        generator = self.generator(params, config.batch_size, resumable)
        if config.loss_only:
            scores = language_evaluation.Scores({}, [], "")
        elif held_out[0].record.shape == "label":
            by_label = self._label_log_probs(params, [question.prompt for question in held_out], resumable)
            scores = language_evaluation.score_labels(held_out, self.labels, by_label)
        elif held_out[0].choices:
            scores = language_evaluation.score_choices(generator, held_out, log_probs[len(references) :], config)
        else:
            answerable = [question for question in held_out if question.record.shape != "text"]
            answerable = each_turn(answerable, self.encoder) if config.every_turn else answerable
            scores = language_evaluation.score_answers(generator, answerable, config)
        heading = f"Held-out loss {results['loss']:.4f} on {len(held_out)} rows"
        heading += f" ({results['response_loss']:.4f} on their responses)" if "response_loss" in results else ""
        heading += f", {results['overlap']} of whose prompts were trained on" if results["overlap"] else ""
        return Evaluation(results | scores.results, scores.predictions, f"{heading}.{scores.summary}")

    def predict(self, params: Tree, paths: Sequence[str], top: int = 1) -> list[dict[str, Any]]:
        """A row or a file that cannot be read gets an `error` in place of a prediction."""
        notes, rows = RowNotes(skip_bad_rows=True), []
        longest = max(self.dataset.words.values(), key=len)
        for path in paths:
            try:
                rows += read_new_rows(Path(path), self.config.data, longest, notes)
            except UserError as error:
                notes.add_bad(path, str(error))
                rows.append(NewRow(path, {}, None))
        encoded = self.encoder.encode((row.record for row in rows if row.record), notes)
        prompts = {id(each.record): each.examples[-1].tokens[: each.examples[-1].response_start] for each in encoded}
        log_probs = dict(zip(prompts, self._label_log_probs(params, list(prompts.values()), UNSAVED), strict=True))
        errors, lines = notes.errors(), []
        for line in notes.remark_lines():
            log.warning(line)
        for row in rows:
            scores = log_probs.get(id(row.record))
            ours = {"error": errors[row.where]} if scores is None else class_scores.ranked(self.labels, scores, top)
            lines.append(
                {f"input_{name}" if name in ADDED_COLUMNS else name: v for name, v in row.cells.items()} | ours
            )
        return lines

    @functools.cached_property
    def label_tokens(self) -> list[list[int]]:
        """Each label as it is taught, with its end token."""
        records = (Record(f"The label {label!r}", "label", words, "?") for label, words in self.dataset.words.items())
        examples = [encoded.examples[-1] for encoded in self.encoder.encode(records)]
        return [example.tokens[example.response_start :].tolist() for example in examples]

    def _label_log_probs(self, params: Tree, prompts: list[np.ndarray], resumable: Resumable) -> np.ndarray:
        return label_log_probs(self.model(), params, prompts, self.label_tokens, resumable)

    def generator(self, params: Tree, batch_size: int, resumable: Resumable = UNSAVED) -> Generator:
        tokenizer, capacity = self.encoder.tokenizer, device_memory(self.config.compute)
        return Generator(self.model(), params, tokenizer, self.stop_tokens, batch_size, capacity, resumable)

    def generate(
        self, params: Tree, prompts: Sequence[Record], decoding: Decoding, batch_size: int, seed: int
    ) -> list[Answer]:
        """Answers prompts, each laid out in the run's template."""
        ids, limit = self.encoder.prompt_ids(prompts), self.pretrained.setting("max_position_embeddings")
        for prompt, tokens in zip(prompts, ids, strict=True):
            require(not limit or len(tokens) <= limit, f"{prompt.where} has {len(tokens)} tokens, over {limit}.")
        return self.generator(params, batch_size).texts(ids, decoding, seed)

    def export_extras(self, folder: Path) -> dict[str, Any]:
        encoder = self.encoder
        template = None if encoder.uses_chat_template else as_chat_template(encoder.template, encoder.tokens)
        copy_tokenizer(self.pretrained.source.folder(*TOKENIZER_FILES), folder, template)
        write_json(folder / METADATA_FILE, self.metadata)
        generation = self.pretrained.source.json("generation_config.json") | {"eos_token_id": self.stop_tokens}
        generation.pop("_from_model_config", None)  # It would let config.json override the stop tokens.
        write_json(folder / "generation_config.json", generation)
        return {}
