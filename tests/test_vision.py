"""ViT against transformers, from image files to exports."""

import json

import numpy as np
import peft
import pytest
import safetensors
import tiny
import torch
import transformers
from PIL import Image

import doran_jax
from doran_jax.data.images.pixels import Preprocessing
from doran_jax.hub.families.vit import architecture


@pytest.mark.parametrize(
    ("kind", "old_names", "size"),
    [("ViTModel", True, 16), ("ViTModel", False, 28), ("ViTForImageClassification", True, 8)],
)
def test_features_match_transformers_under_both_names_at_any_size(kind, old_names, size, tmp_path):
    folder = tiny.vision_model(tmp_path, kind, save_original_format=old_names)
    with safetensors.safe_open(folder / "model.safetensors", "numpy") as stored:
        assert any("q_proj" in name for name in stored.keys()) != old_names  # noqa: SIM118
    pixels = np.random.default_rng(0).standard_normal((2, size, size, 3), np.float32)
    with torch.no_grad():
        theirs = transformers.ViTModel.from_pretrained(folder)
        expected = theirs(torch.tensor(pixels).permute(0, 3, 1, 2), interpolate_pos_encoding=True).last_hidden_state[
            :, 0
        ]
    np.testing.assert_allclose(tiny.logits(*doran_jax.load_model(str(folder)), pixels), expected, atol=1e-4)


def their_probabilities(model, folder, files):
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    pixels = processor([Image.open(file) for file in files], return_tensors="pt").pixel_values
    with torch.no_grad():
        return (
            model(pixels, interpolate_pos_encoding=pixels.shape[-1] != model.config.image_size)
            .logits.softmax(-1)
            .numpy()
        )


def test_a_stock_classifier_predicts_as_in_transformers(photos, tmp_path, capsys):
    folder, files = tiny.vision_model(tmp_path, "ViTForImageClassification"), sorted(photos.glob("test/*/0.png"))
    expected = their_probabilities(tiny.reference(folder, "ViTForImageClassification"), folder, files)
    capsys.readouterr()
    tiny.doran("predict", "--model", folder, "--dtype", "float32", "--json", *files)
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [row["prediction"] for row in rows] == [f"LABEL_{id}" for id in expected.argmax(1)]
    np.testing.assert_allclose([row["probability"] for row in rows], expected.max(1), atol=1e-5)
    tiny.doran("predict", "--model", folder, photos / "test")
    named = [line.split("\t")[0] for line in capsys.readouterr().out.splitlines()]
    assert named == list(map(str, sorted(photos.glob("test/*/*.png"))))

    (tmp_path / "broken.png").write_bytes(b"")
    command = ["predict", "--model", folder, "--dtype", "float32", "--top-k", 2, "--json"]
    assert "broken.png is damaged" in tiny.refusal(*command, tmp_path / "broken.png", *files)
    broken, *rows = (json.loads(line) for line in capsys.readouterr().out.splitlines())
    tops = [[each["probability"] for each in row["top"]] for row in rows]
    np.testing.assert_allclose(tops, -np.sort(-expected), atol=1e-5)
    assert "prediction" not in broken


@pytest.mark.parametrize(
    "extra", [[], ["--data.image-size", 24, "--data.augment"]], ids=["plain", "resized-and-cropped"]
)
def test_training_results_and_both_exports(vision_flags, vit, photos, tmp_path, extra):
    run = tmp_path / "run"
    tiny.doran("train", *vision_flags, *extra, "--eval.before", "--workdir", run)
    results, predictions = json.loads((run / "results.json").read_text()), tiny.read_rows(run / "predictions.jsonl")
    assert tiny.losses(run)[0] == pytest.approx(np.log(3), abs=1e-6), "The head starts at zero."
    assert [row["examples"] for row in tiny.read_rows(run / "metrics.jsonl")[:3]] == [8, 8, 5]
    assert (results["accuracy"], results["accuracy_per_class"]) == (1, dict.fromkeys(tiny.COLOURS, 1))
    assert results["confusion_matrix"] == (3 * np.eye(3)).tolist()

    for kind in ("peft", "merged"):
        tiny.doran("export", "--run", run, "--format", kind, "--out", tmp_path / kind)
    base = transformers.ViTForImageClassification.from_pretrained(
        vit, config=transformers.AutoConfig.from_pretrained(tmp_path / "peft")
    )
    exported = {
        "peft": peft.PeftModel.from_pretrained(base, tmp_path / "peft", strict_adapter_check="error"),
        "merged": tiny.reference(tmp_path / "merged", "AutoModelForImageClassification"),
    }
    for kind, model in exported.items():
        theirs = their_probabilities(model, tmp_path / kind, [row["image"] for row in predictions])
        assert [model.config.id2label[id] for id in theirs.argmax(1)] == [row["prediction"] for row in predictions]
        np.testing.assert_allclose(theirs.max(1), [row["probability"] for row in predictions], atol=1e-5)
    for subject in (["--model", tmp_path / "merged"], ["--model", vit, "--peft", tmp_path / "peft"]):
        tiny.doran("eval", *subject, "--data", photos, "--dtype", "float32", "--workdir", tmp_path / "again")
        assert json.loads((tmp_path / "again/results.json").read_text())["loss"] == pytest.approx(
            results["loss"], abs=1e-5
        )


def test_confusion_rows_are_true_classes_and_a_missing_class_shifts_no_label(vision_flags, tmp_path):
    mislabelled = tiny.photos(tmp_path / "held out", 2, seed=2)
    (mislabelled / "blue").rename(mislabelled / "red/really blue")
    tiny.doran("train", *vision_flags, "--data.eval", mislabelled, "--workdir", tmp_path / "run")
    results = json.loads((tmp_path / "run/results.json").read_text())
    assert results["confusion_matrix"] == [[0, 0, 0], [0, 2, 0], [2, 0, 2]]
    assert results["accuracy_per_class"] == {"dark green": 1, "red": 0.5}
    tiny.doran("report", tmp_path / "run")
    assert (tmp_path / "run/report/mistakes.csv").read_text().count(",red,blue,") == 2
    pixels = np.asarray(Image.open(tmp_path / "run/report/mistakes.png").convert("RGB"), int)
    assert (pixels[..., 2] - pixels[..., 0] > 80).mean() > 0.1, "The thumbnails are of the blue images."


def test_bad_images_and_labels_are_named_before_training(vision_flags, tmp_path):
    folder = tiny.photos(tmp_path / "photos", 2, seed=0)
    command = ["train", *vision_flags, "--data.eval", folder, "--workdir", tmp_path / "run"]
    (folder / "red/1.png").write_bytes((folder / "red/1.png").read_bytes()[:200])
    assert "red/1.png is damaged" in tiny.refusal(*command)
    (folder / "red").rename(folder / "crimson")
    assert "'crimson', which training did not have" in tiny.refusal(*command)
    assert "multiple of 4" in tiny.refusal(*command, "--data.image-size", 18)
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_augmentation_is_seeded_and_varied():
    image = Image.fromarray(np.random.default_rng(0).integers(0, 255, (40, 60, 3), np.uint8))
    crops = [
        Preprocessing.of_checkpoint({}, 28, True).pixels(image, np.random.RandomState(seed)) for seed in (0, 0, 1, 2)
    ]
    assert len({crop.tobytes() for crop in crops}) == 3
    assert {crop.shape for crop in crops} == {(28, 28, 3)}


@pytest.mark.parametrize(
    ("flags", "count"),
    [([], 385_560), (["--adapter.method", "lora"], 294_912), (["--adapter.method", "parallel"], 156_768)],
)
def test_vit_b16_parameter_counts(flags, count, photos, tmp_path, capsys):
    (tmp_path / "config.json").write_text('{"model_type": "vit"}')
    tiny.doran(
        "plan",
        "--config",
        tiny.ROOT / "configs/vit_vtab.py",
        "--model",
        tmp_path,
        "--data.train",
        photos,
        "--json",
        *flags,
    )
    assert json.loads(capsys.readouterr().out)["trainable_parameters"] == count + 769 * 3


def test_a_config_that_omits_settings_means_what_it_does_in_transformers():
    assert architecture({}) == architecture(transformers.ViTConfig().to_dict())


def test_training_on_images_leaves_pytorch_unimported(vision_flags, tmp_path):
    """It would take a fifth of a ViT run's memory."""
    code = "from doran_jax.cli import program; program(); import sys; assert 'torch' not in sys.modules"
    tiny.finish(tiny.spawn("train", *vision_flags, "--steps", 1, "--workdir", tmp_path, code=code))


def test_results_grow_with_the_examples_and_not_with_the_classes(vision_flags, photos, tmp_path):
    first, second = sorted(photos.glob("test/*/0.png"))[:2]
    for name in ("train", "test"):
        (tmp_path / f"{name}.txt").write_text(f"{first} 0\n{second} 2999\n")
    tiny.doran("train", *vision_flags, "--data.train", tmp_path, "--steps", 2, "--workdir", tmp_path / "run")
    results = (tmp_path / "run/results.json").read_text()
    assert len(results) < 3000 and json.loads(results)["overlap"] == 2


def test_every_bad_image_is_listed_or_skipped(vision_flags, tmp_path, capsys):
    folder = tiny.photos(tmp_path / "photos", 2, seed=0)
    for name in ("red/1.png", "blue/0.png"):
        (folder / name).write_bytes(b"not a picture")
    command = ["plan", *vision_flags, "--data.train", folder, "--json"]
    message = tiny.refusal(*command)
    assert "red/1.png is damaged" in message and "blue/0.png is damaged" in message
    tiny.doran(*command, "--data.skip-bad-rows")
    assert json.loads(capsys.readouterr().out)["data"]["examples"] == 4
