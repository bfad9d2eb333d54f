"""The largest float32 logit differences from transformers and PEFT, for a run on a real model.

python -m benchmarks.parity RUN [IMAGE...]
"""

import sys
import tempfile

import jax
import numpy as np
import peft
import torch
import transformers
from PIL import Image

import doran_jax
from doran_jax.cli import main as doran
from doran_jax.data.images.pixels import decode
from doran_jax.runs.loading import open_model

TEXT = "Below is an instruction that describes a task. The quick brown fox jumps over the lazy dog, 1234 times."


def main(folder, images, scratch):
    run = doran_jax.load_run(folder, dtype="float32")
    name = run.task.config.model
    for kind in ("peft", "merged"):
        doran(["export", "--run", folder, "--format", kind, "--out", f"{scratch}/{kind}", "--dtype", "float32"])
    if images:
        kind, options = transformers.AutoModelForImageClassification, {"interpolate_pos_encoding": True}
        is_own_size = "data.image_size" in run.folder.read_record().get("defaulted", [])
        settings, processor = (
            run.task.preprocessing,
            transformers.AutoImageProcessor.from_pretrained(name if is_own_size else f"{scratch}/merged"),
        )
        pixels = np.stack([settings.pixels(decode(open(image, "rb").read(), image)) for image in images])  # noqa: SIM115
        ours_in = ((pixels * settings.rescale - settings.mean) / settings.std).astype(np.float32)
        theirs_in = processor([Image.open(image) for image in images], return_tensors="pt").pixel_values
        base = kind.from_pretrained(
            name, config=transformers.AutoConfig.from_pretrained(f"{scratch}/peft"), dtype=torch.float32
        )
        hidden = base.base_model(theirs_in, **options).last_hidden_state
        untuned = torch.cat([hidden[:, 0], hidden[:, 1:].mean(1)], dim=1)[:, : run.model.arch.features]
    else:
        kind, options = transformers.AutoModelForCausalLM, {}
        theirs_in = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
        ours_in, base = theirs_in.numpy(), kind.from_pretrained(name, dtype=torch.float32)
        untuned = base(theirs_in).logits

    def report(what, params, theirs):
        ours = jax.jit(run.model.apply)({"params": params}, ours_in)
        print(f"{what}: {np.abs(ours - theirs.numpy()).max():.1e}")

    report("base model", doran_jax.load_model(name)[1], untuned)
    report("merged export", run.params, kind.from_pretrained(f"{scratch}/merged")(theirs_in, **options).logits)
    adapted = peft.PeftModel.from_pretrained(base, f"{scratch}/peft", is_trainable=True, strict_adapter_check="error")
    report("PEFT export", run.params, adapted.eval()(theirs_in, **options).logits)

    with torch.enable_grad():
        optimizer = torch.optim.AdamW([p for p in adapted.parameters() if p.requires_grad], lr=1e-3)
        for _ in range(3):
            optimizer.zero_grad()
            adapted(theirs_in, **options).logits.log_softmax(-1)[..., 0].mean().neg().backward()
            optimizer.step()
    adapted.save_pretrained(f"{scratch}/peft")
    imported = open_model(doran_jax.Config(model=name, dtype="float32"), f"{scratch}/peft")
    report("DoRA trained on by PEFT", imported.params, adapted(theirs_in, **options).logits)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        main(sys.argv[1], sys.argv[2:], scratch)
