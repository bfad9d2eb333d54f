import re

import pytest
import tiny

from doran_jax.cli.flags import parse_config


@pytest.mark.parametrize("index", [0, 1])
def test_the_api_examples_pass_their_own_assertions(index, llama):
    example = re.findall(r"```python\n(.*?)```", (tiny.ROOT / "docs/api.md").read_text(), re.DOTALL)[index]
    assert "assert " in example
    exec(example.replace("HuggingFaceTB/SmolLM2-135M", str(llama)), {"__name__": __name__})


@pytest.mark.parametrize("path", sorted(tiny.ROOT.glob("configs/*.py")), ids=lambda path: path.stem)
def test_each_config_has_a_run_folder_of_its_own(path):
    assert parse_config("train", ["--config", str(path)]).workdir == f"runs/{path.stem}"
