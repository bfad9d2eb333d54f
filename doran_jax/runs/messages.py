"""What `doran train` says before its first step and after its last."""

from typing import Any

import jax

from doran_jax.runs.batching import total_steps
from doran_jax.runs.layout import Layout
from doran_jax.tasks.task import Task
from doran_jax.tasks.training_data import TrainingData

SHOWN_CHARACTERS = 1200
CLEAR_SHARE, CLEAR_GAP = 0.05, 0.02
"""Two validation losses differ clearly if they are this share and this much apart."""


def opening(layout: Layout, data: TrainingData, held_out: Any, sample: Any) -> str:
    example, tokens = data.first_example(), layout.task.config.adapter.tokens
    if len(example) > SHOWN_CHARACTERS:
        example = f"{example[: SHOWN_CHARACTERS // 2]} […] {example[-SHOWN_CHARACTERS // 2 :]}"
    devices = f"{jax.device_count()} x {jax.devices()[0].device_kind}"
    lines = [
        f"Training {layout.parameter_counts['trainable']:,} parameters on {len(data):,} examples, on {devices}.",
        f"{schedule(layout.task, data)}.",
        "First example, with the loss on ⟦these parts⟧:",
        example,
        *layout.task.data_notes(),
    ]
    if tokens:
        lines.append(f"The embeddings of the tokens {', '.join(map(str, tokens))} are trained too.")
    if sample is not None:
        lines.append(f"{len(sample):,} examples are validated during training.")
    if held_out is None:
        lines.append("Nothing will be evaluated at the end: that takes --data.eval or --data.validate.")
    else:
        lines.append(f"{len(held_out):,} held-out examples will be evaluated at the end.")
    return "\n".join(lines)


def schedule(task: Task, data: TrainingData) -> str:
    config = task.config
    steps = f"{total_steps(task, data):,} steps of {config.examples_per_step} examples"
    return f"{steps}, at a learning rate of {config.optim.learning_rate:g}"


def closing(notes: dict[str, Any], path: Any) -> list[str]:
    """Advice from the validation curve."""
    curve = dict(notes.get("validation", {}).get("losses", []))
    if not curve:
        return []
    last, best = max(curve), notes["best_step"]
    lines = [f"Stopped early at step {last}: the validation loss had stopped falling."] * notes["stopped_early"]
    if _is_clearly_above(curve[last], curve[best]):
        lines.append(
            f"The last step is worse than step {best}, at a validation loss of {curve[last]:.4f} against "
            f"{curve[best]:.4f}. --checkpoint best uses that step."
        )
    # The learning rate ends at zero, so the very end of a curve is always flat.
    earlier = max((step for step in curve if step <= 0.7 * last), default=last)
    if best == last and _is_clearly_above(curve[earlier], curve[last] * (1 + CLEAR_SHARE)):
        lines.append(
            f"The validation loss was still falling fast, from {curve[earlier]:.4f} at step {earlier} to "
            f"{curve[last]:.4f}. A new run with --init-from {path} trains further."
        )
    return lines


def _is_clearly_above(loss: float, other: float) -> bool:
    return loss - other > max(CLEAR_SHARE * other, CLEAR_GAP)
