import doctest
import re

import pytest
import tiny

import doran_jax
from doran_jax.cli.flags import parse_config
from doran_jax.tasks.registry import make_task


def examples(page):
    return re.findall(r"```python\n(.*?)```", (tiny.ROOT / "docs" / page).read_text(), re.DOTALL)


@pytest.mark.parametrize(("page", "index"), [(p, i) for p in ("api.md", "kan.md") for i in range(len(examples(p)))])
def test_the_examples_pass_their_own_assertions(page, index, llama, trained):
    example = examples(page)[index]
    assert "assert " in example
    exec(
        example.replace("HuggingFaceTB/SmolLM2-135M", str(llama)).replace("runs/chat", str(trained)),
        {"__name__": __name__},
    )


@pytest.mark.parametrize("name", [name for name in doran_jax.__all__ if name.islower()])
def test_each_public_function_has_an_example_that_runs(name, llama, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    function = getattr(doran_jax, name)
    text = function.__doc__.replace("HuggingFaceTB/SmolLM2-135M", str(llama)).replace("runs/chat", str(trained))
    example = doctest.DocTestParser().get_doctest(text, dict(function.__globals__), name, None, None)
    results = doctest.DocTestRunner(verbose=False).run(example)
    assert results.attempted and not results.failed


def test_the_example_sweep_has_the_runs_that_it_describes():
    names = {}
    exec(examples("studies.md")[0].replace("epochs=5)", "epochs=5).with_settings({'data.train': 'photos'})"), names)
    cells, configs = names["get_config"]().expand()
    assert len(cells) == 6 and {config.optim.learning_rate for config in configs.values()} > {3e-5, 0.01}


def test_the_example_config_is_read_and_overridden(tmp_path):
    (tmp_path / "mine.py").write_text(examples("configuration.md")[0])
    config = parse_config("train", ["--config", str(tmp_path / "mine.py"), "--epochs", "2"])
    assert (config.steps, config.epochs, config.data.template) == (None, 2, "chat")


def test_links_between_pages_lead_somewhere():
    for page in [tiny.ROOT / "README.md", *tiny.ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / (file or page.name)
            assert target.exists(), (page.name, file)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            anchors = [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings]
            assert anchor in ["", *anchors], (page.name, file, anchor)


@pytest.mark.parametrize("path", sorted(tiny.ROOT.glob("configs/[!_]*.py")), ids=lambda path: path.stem)
def test_each_config_is_found_by_name_and_has_a_run_folder_of_its_own(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = parse_config("train", ["--config", path.stem])
    assert config.workdir == f"runs/{path.stem}"
    assert config.model and config.data.train and config.optim.learning_rate, "A ready config spells these out."


def test_each_sample_row_in_the_docs_is_read(llama, tmp_path):
    blocks = re.findall(r"```json\n(.*?)```", (tiny.ROOT / "docs/data.md").read_text(), re.DOTALL)
    rows = "".join(blocks).splitlines()
    for row in rows:
        (tmp_path / "rows.jsonl").write_text(f"{row}\n{row.replace('card_arrival', 'other')}\n")
        task = make_task(doran_jax.Config(str(llama)).with_settings({"data.train": str(tmp_path / "rows.jsonl")}))
        assert len(task.training_data()) == 2 and not task.dataset.notes.unused_columns
    assert len(rows) == 7
