"""Data fractions and validation data."""

import json
from collections import Counter

import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from doran_jax.cli.flags import parse_config
from doran_jax.data import subsets
from doran_jax.tasks.registry import make_task


def task_of(*flags):
    return make_task(parse_config("train", list(map(str, flags))))


@given(st.lists(st.sampled_from("abc"), min_size=1, max_size=200), st.floats(0.001, 1), st.integers(0, 9))
def test_fractions_are_stratified_nested_and_apart_from_validation(labels, fraction, seed):
    part, half = (subsets.training_part(labels, None, own, seed) for own in (fraction, fraction / 2))
    kept = Counter(np.array(labels)[part])
    assert all(kept[label] >= 1 and abs(kept[label] - fraction * n) < 1 for label, n in Counter(labels).items())
    assert (half <= part).all()
    aside = subsets.validation_part(labels, range(len(labels)))
    assert aside.sum() == len(labels) // 10 and (subsets.training_part(labels, ~aside, 1, seed) == ~aside).all()


def test_a_fraction_keeps_each_answer_and_the_number_of_examples_seen(llama, tmp_path, capsys):
    answers = ["true"] * 80 + ["false"] * 20
    rows = [{"instruction": f"{i}\nAnswer format: true/false", "output": a, "answer": a} for i, a in enumerate(answers)]
    flags = ["--model", llama, "--data.train", tiny.write_rows(tmp_path / "rows.jsonl", rows), "--batch-size", 5]
    flags += ["--data.template", "alpaca"]
    task = task_of(*flags, "--data.fraction", 0.1)
    corpus = task.training_data().corpus
    texts = Counter(task.encoder.tokenizer.decode(corpus[i].tokens[corpus[i].supervised]) for i in range(len(corpus)))
    assert texts == {"true</s>": 8, "false</s>": 2}
    for fraction in (0.1, 0.3, 1):
        tiny.doran("plan", *flags, "--data.fraction", fraction, "--json")
        assert json.loads(capsys.readouterr().out)["steps"] == 60


def test_text_is_validated_on_its_own_split_or_on_rows_set_aside(llama, tmp_path):
    rows = [{"prompt": f"{index}?", "completion": "!"} for index in range(45)]
    tiny.write_rows(tmp_path / "train.jsonl", rows[:40])
    tiny.write_rows(tmp_path / "test.jsonl", rows[40:42])

    def split():
        task = task_of("--model", llama, "--data.train", tmp_path, "--data.validate", "--data.template", "plain")
        corpus, held_out = task.training_data().corpus, [question.record.prompt for question in task.held_out_data()]
        return [task.encoder.tokenizer.decode(corpus[i].tokens[1:-2]) for i in range(len(corpus))], held_out

    trained, held_out = split()
    assert len(held_out) == 4 and sorted(trained + held_out) == sorted(row["prompt"] for row in rows[:40])
    tiny.write_rows(tmp_path / "validation.jsonl", rows[42:])
    assert split() == ([row["prompt"] for row in rows[:40]], ["42?", "43?", "44?"])


def test_a_vtab_folder_is_tuned_on_train800_and_val200(vit, tmp_path):
    images = sorted(tiny.photos(tmp_path / "images", 4, seed=0).rglob("*.png"))
    lines = [f"{path.relative_to(tmp_path)} {index % 2}\n" for index, path in enumerate(images)]
    for name, own in {
        "train800": lines[:6],
        "val200": lines[6:8],
        "train800val200": lines[:8],
        "test": lines[8:],
    }.items():
        (tmp_path / f"{name}.txt").write_text("".join(own))
    for flags, sizes in (([], (8, 4)), (["--data.validate"], (6, 2))):
        task = task_of("--model", vit, "--data.train", tmp_path, *flags)
        assert (len(task.training_data()), len(task.held_out_data())) == sizes


def test_data_with_no_equal_rows_is_split_as_it_always_was():
    """Stored sweeps depend on it."""
    labels = ["ab"[index % 3 == 0] for index in range(40)]
    assert np.flatnonzero(subsets.validation_part(labels, range(40))).tolist() == [2, 4, 15, 36]


def test_rows_with_one_prompt_stay_on_one_side(llama, tmp_path):
    for name in ("first", "second"):
        rows = [{"prompt": f"{index % 20}?", "completion": f"{name}{index}"} for index in range(60 + len(name))]
        tiny.write_rows(tmp_path / name / "train.jsonl", rows[len(name) :])
    task = task_of("--model", llama, "--data.train", tmp_path, "--data.validate", "--data.template", "plain")
    corpus, held_out = task.training_data().corpus, [question.record.prompt for question in task.held_out_data()]
    trained = [task.encoder.tokenizer.decode(corpus[i].tokens[~corpus[i].supervised][1:]) for i in range(len(corpus))]
    assert len(trained) + len(held_out) == 120 and len(held_out) >= 12 and not set(trained) & set(held_out)


def test_equal_images_stay_on_one_side_and_the_users_overlap_is_counted(vit, tmp_path):
    for path in list(tiny.photos(tmp_path / "train", 7, seed=0).rglob("*.png")):
        Image.open(path).save(path.with_suffix(".bmp"))
    task = task_of("--model", vit, "--data.train", tmp_path, "--data.validate")
    trained, held_out = task.training_data().loader, task.held_out_data()
    stems = [{loader.name(i)[:-4] for i in range(len(loader))} for loader in (trained, held_out)]
    assert (len(trained), len(held_out)) == (38, 4) and not stems[0] & stems[1] and not task.data_notes()

    tiny.photos(tmp_path / "test", 1, seed=0)  # Its first image is the first of train/.
    task = task_of("--model", vit, "--data.train", tmp_path)
    task.held_out_data()
    assert task.data_notes() == ["1 of the 3 held-out images are in the training data too."]


@pytest.mark.parametrize("name", ["valid", "dev"])
@pytest.mark.parametrize("kind", ["text", "images"])
def test_one_rule_names_the_splits_of_text_and_images(kind, name, llama, vit, tmp_path):
    def add(split, count):
        if kind == "text":
            tiny.write_rows(tmp_path / f"{split}.jsonl", tiny.sums(3 * count))
        else:
            tiny.photos(tmp_path / split, count, seed=count)

    def sizes(*flags):
        task = task_of("--model", llama if kind == "text" else vit, "--data.train", tmp_path, *flags)
        return len(task.training_data()), len(task.held_out_data())

    add("train", 10)
    add(name, 2)
    assert sizes() == sizes("--data.validate") == (30, 6)
    assert sizes("--data.validate", "--data.spare-test") == (27, 3)
    add("test", 3)
    assert (sizes(), sizes("--data.validate", "--data.spare-test")) == ((30, 9), (30, 6))
