"""Chat, prompts as conversations, and model cards."""

import io
import json
import re

import huggingface_hub
import numpy as np
import oracle
import pytest
import tiny
import torch
from PIL import Image

import doran_jax
from doran_jax import Config, UserError
from doran_jax.models.decode import advance
from doran_jax.runs.loading import open_model

QUESTIONS = ["What is 1 + 4? ", "And twice that? " * 6, "é?"]


@pytest.fixture(scope="module")
def talker(llama):
    return open_model(Config(model=str(llama), dtype="float32"), None)


def in_transformers(model, messages, new_tokens):
    tokenizer = tiny.tokenizer()
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=new_tokens, do_sample=False, eos_token_id=[1, 3])
    return tokenizer.decode([token for token in tokens[0, inputs.input_ids.shape[1] :] if token not in (1, 3)])


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.8, "top_k": 20, "seed": 3}], ids=["greedy", "sampled"])
def test_a_chat_replies_as_generate_does_and_later_turns_compile_nothing(talker, llama, sampling):
    chat, programs = talker.chat(system="Be brief.", max_length=320, max_new_tokens=8, **sampling), []
    for question in QUESTIONS:
        pieces = list(chat.reply(question))
        programs.append(advance._cache_size())
        assert "".join(pieces) == chat.messages[-1]["content"]
    assert len(set(programs)) == 1 and len(pieces) > 1
    for end in (2, 6):
        expected = talker.generate([chat.messages[1:end]], system="Be brief.", max_new_tokens=8, **sampling)
        assert [chat.messages[end]["content"]] == expected
    if not sampling:
        assert chat.messages[2]["content"] == in_transformers(tiny.reference(llama), chat.messages[:2], 8)


def test_old_messages_make_way_and_one_that_cannot_fit_is_refused(talker, caplog):
    chat = talker.chat(max_length=320, max_new_tokens=8)
    for question in ("a" * 200, "b" * 200):
        reply = "".join(chat.reply(question))
    assert "first 2 messages no longer fit" in caplog.text
    assert [reply] == talker.generate(["b" * 200], max_new_tokens=8)
    with pytest.raises(UserError, match="Raise --max-length"):
        next(chat.reply("c" * 400))
    assert len(chat.messages) == 4


def test_the_command_talks_in_the_runs_own_template_and_can_leave_the_adapter_out(trained, llama, capsys, monkeypatch):
    def printed(*arguments):
        capsys.readouterr()
        tiny.doran(*arguments, "--max-new-tokens", 6)
        return capsys.readouterr().out

    monkeypatch.setattr("sys.stdin", io.StringIO("What is 1 + 4? \n\n/new\nWhat is 7 + 1? \n"))
    asked = ["--prompt", "What is 1 + 4? ", "--prompt", "What is 7 + 1? "]
    tuned = printed("generate", "--run", trained, *asked)
    assert printed("chat", "--run", trained, "--max-length", 64) == tuned
    base = printed("generate", "--model", llama, "--data.template", "plain", "--dtype", "float32", *asked)
    assert printed("generate", "--run", trained, "--base", *asked) == base != tuned


FILES = {
    "rows.jsonl": '{"prompt": "Hi", "completion": "x"}\n',
    "questions.csv": "Instruction,id\nHi,7\n",
    "chats.jsonl": '{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "x"}]}\n',
    "asked.json": '[{"conversations": [{"from": "human", "value": "Hi"}]}]',
    "pairs.jsonl": '{"prompt": "Hi", "chosen": "x", "rejected": "y"}\n',
    "lines.txt": "Hi\n",
}


@pytest.mark.parametrize("name", FILES)
def test_generate_reads_what_training_reads(llama, name, tmp_path, capsys):
    (tmp_path / name).write_text(FILES[name])
    flags = ["--model", llama, "--dtype", "float32", "--max-new-tokens", 8, "--system", "Be brief.", "--json"]
    tiny.doran("generate", *flags, "--prompts", tmp_path / name)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    assert json.loads(capsys.readouterr().out)["completion"] == in_transformers(tiny.reference(llama), messages, 8)


@pytest.fixture(scope="module")
def classifier(vision_flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier") / "run"
    tiny.doran("train", *vision_flags, "--data.image-size", 8, "--eval.every", 0, "--workdir", folder)
    return folder


@pytest.mark.parametrize("kind", ["peft", "merged"])
@pytest.mark.parametrize("task", ["trained", "classifier"])
def test_the_code_in_a_card_runs_what_was_trained(task, kind, request, tmp_path, monkeypatch, capsys):
    folder = request.getfixturevalue(task)
    run = doran_jax.load_run(folder)
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (20, 30), tiny.COLOURS["red"]).save("image.jpg")
    tiny.doran("export", "--run", folder, "--format", kind, "--out", "out")
    card = huggingface_hub.ModelCard.load("out/README.md")
    assert card.data.pipeline_tag == ("text-generation" if task == "trained" else "image-classification")
    assert f"{json.loads((folder / 'results.json').read_text())['loss']:.4f}" in card.text
    assert "pytest" not in card.content and "What is" not in card.content

    capsys.readouterr()
    model = oracle.run_card(tmp_path / "out", run.task.config.model)
    expected = run.generate(["Hello"])[0] if task == "trained" else run.predict(["image.jpg"])[0]["prediction"]
    assert capsys.readouterr().out.strip() == re.sub("<s>|<turn>|<end>", "", expected).strip()
    if task == "classifier":
        pixels = np.random.default_rng(0).standard_normal((2, 8, 8, 3), np.float32)
        logits = model(torch.tensor(pixels).permute(0, 3, 1, 2), interpolate_pos_encoding=True).logits.detach()
        np.testing.assert_allclose(logits, tiny.logits(run.model, run.params, pixels), atol=1e-4)
    if kind == "peft":
        assert "is a PEFT adapter" in tiny.refusal("generate", "--model", "out", "--prompt", "A")
        assert "--init-from" in tiny.refusal("plan", "--model", folder)
