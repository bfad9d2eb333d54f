"""An export's README.md, in the hub's format. It names no local path, and quotes no training row."""

import json
import re
from typing import Any

from huggingface_hub import ModelCardData

from doran_jax.data.hub_datasets import HUB_PREFIX
from doran_jax.runs.loading import Run
from doran_jax.tasks.language import LanguageTask

SCORES = ("loss", "response_loss", "accuracy", "macro_f1", "chrf", "tool_call_accuracy", "margin")
THIS_MODEL, LOCAL_BASE = "OWNER/NAME", "BASE_MODEL"
"""For the reader to fill in."""
BITSANDBYTES = {
    "nf4": 'load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype="{dtype}"',
    "int8": "load_in_8bit=True",
}
ANSWERING = """\
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
stops = transformers.GenerationConfig.from_pretrained(name).eos_token_id
messages = [{"role": "user", "content": "Hello"}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").to(model.device)
tokens = model.generate(**inputs, max_new_tokens=128, do_sample=False, eos_token_id=stops)
print(tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))"""
CLASSIFYING = """\
processor = transformers.AutoImageProcessor.from_pretrained(name)
pixels = processor(transformers.image_utils.load_image("image.jpg"), return_tensors="pt")["pixel_values"]
logits = model(pixel_values=pixels.to(model.device, model.dtype), interpolate_pos_encoding=True).logits
print(model.config.id2label[logits.argmax().item()])"""


def model_card(run: Run, kind: str) -> str:
    """`kind` is `peft` or `merged`."""
    task, config = run.task, run.task.config
    is_text, on_hub = isinstance(task, LanguageTask), task.pretrained.source.commit is not None
    dataset = _hub_dataset(config.data.train)
    header = ModelCardData(
        base_model=config.model if on_hub else None,
        base_model_relation={"peft": "adapter", "merged": "finetune"}[kind] if on_hub else None,
        datasets=[dataset] if dataset else None,
        library_name="peft" if kind == "peft" else "transformers",
        pipeline_tag="text-generation" if is_text else "image-classification",
        tags=["doran-jax", config.adapter.method, *["dpo"] * task.has_reference],
    )
    base = _code(str(config.model)) if on_hub else "a model that is not on the hub"
    title = f"An adapter for {base}" if kind == "peft" else f"A fine-tune of {base}"
    sections = [f"---\n{header.to_yaml()}\n---", f"# {title}", _table("Training", _training(run, dataset))]
    if scores := _scores(run):
        sections.append(_table("Held-out score", scores))
    sections += ["## Use", _fenced(_loading(run, kind) + (ANSWERING if is_text else CLASSIFYING), "python")]
    if isinstance(task, LanguageTask):
        layout = task.encoder.tokenizer.decode(task.encoder.prompt_ids(["YOUR PROMPT"])[0])
        sections += ["## Prompt layout", "The tokenizer's chat template writes it:", _fenced(layout, "text")]
    return "\n\n".join(sections) + "\n"


def _training(run: Run, dataset: str | None) -> dict[str, Any]:
    config, record = run.task.config, run.folder.read_record() if run.folder else {}
    adapter, labels = config.adapter, run.task.metadata.get("labels")
    has_targets = adapter.method != "full"
    facts = {
        "Method": adapter.method + f", rank {adapter.r}, on {_code(' '.join(adapter.patterns))}" * has_targets,
        "Objective": f"DPO, with beta {config.dpo.beta}" if run.task.has_reference else "Cross-entropy",
        "Frozen weights": run.task.pretrained.quantization or config.dtype,
        "Data": _code(dataset) if dataset else "Not on the hub",
        "Examples": f"{record['data']['examples']:,}" if record else None,
        "Labels": len(labels) if labels else None,
        "Steps": f"{run.step:,}, of {config.examples_per_step} examples each",
        "Learning rate": f"{config.optim.learning_rate:.3g}",
        "Started from": "An earlier adapter" if config.init_from else None,
    }
    return {name: value for name, value in facts.items() if value is not None}


def _scores(run: Run) -> dict[str, Any]:
    """Training's own, if they are of the checkpoint that is exported."""
    results = run.folder.final_results() if run.folder else None
    if not results or results["settings"]["step"] != run.step:
        return {}
    scores = {_code(name): f"{results[name]:.4f}" for name in SCORES if name in results}
    caveats = {"Examples": results.get("examples"), "Examples that were also trained on": results.get("overlap")}
    caveats["The step was chosen on this data"] = results.get("step_chosen_on_this_data") and "Yes"
    return scores | {name: value for name, value in caveats.items() if value}


def _loading(run: Run, kind: str) -> str:
    config, source = run.task.config, run.task.pretrained.source
    is_text = isinstance(run.task, LanguageTask)
    loader = f"transformers.AutoModelFor{'CausalLM' if is_text else 'ImageClassification'}.from_pretrained"
    name = f'name = "{THIS_MODEL}"  # Where this model is: a name on the hub, or a folder'
    if kind == "merged":
        return f"import transformers\n\n{name}\nmodel = {loader}(name)\n"
    arguments = [f"{json.dumps(source.name)},", f'revision="{source.commit}",']
    arguments = arguments if source.commit else [f'"{LOCAL_BASE}",  # The folder of the model that was fine-tuned']
    arguments.append(f'dtype="{config.dtype}",')
    if not is_text:
        arguments += ["config=transformers.AutoConfig.from_pretrained(name),", "ignore_mismatched_sizes=True,"]
    if config.quantize and not run.task.pretrained.stored_quantization:
        settings = BITSANDBYTES[config.quantize].format(dtype=config.dtype)
        settings += "" if is_text else ', llm_int8_skip_modules=["classifier"]'
        arguments.append(f"quantization_config=transformers.BitsAndBytesConfig({settings}),")
    base = "\n    ".join([f"base = {loader}(", *arguments]) + "\n)"
    return f"import peft\nimport transformers\n\n{name}\n{base}\nmodel = peft.PeftModel.from_pretrained(base, name)\n"


def _hub_dataset(source: str | None) -> str | None:
    if not (source and source.startswith(HUB_PREFIX)):
        return None
    return "/".join(source.removeprefix(HUB_PREFIX).partition(":")[0].split("/")[:2])


def _table(heading: str, rows: dict[str, Any]) -> str:
    return "\n".join([f"| {heading} | |", "|---|---|", *(f"| {name} | {value} |" for name, value in rows.items())])


def _code(text: str) -> str:
    return "`" + re.sub(r"[`|\s]", " ", text) + "`"


def _fenced(text: str, language: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{text}\n{fence}"
