"""Checkpoints that bitsandbytes has quantized to 4 bits."""

import functools
import json
import math
import re
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from doran_jax.errors import UserError, require
from doran_jax.hub.tensors import Tensors
from doran_jax.ops.quantized import dequantize, scales_by_group
from doran_jax.structs import QuantizedKernel

STATE = ".quant_state.bitsandbytes__"


def stored_kind(config: dict[str, Any], name: str) -> str | None:
    """`nf4` or `fp4` if a config.json describes such a checkpoint. Any other quantization is refused."""
    if not (settings := config.get("quantization_config")):
        return None
    method = settings.get("quant_method", "bitsandbytes")
    if method == "bitsandbytes" and settings.get("load_in_4bit"):
        return settings.get("bnb_4bit_quant_type", "fp4")
    raise UserError(
        f"{name} is already quantized ({'bitsandbytes, 8 bits' if method == 'bitsandbytes' else method}), and only "
        "bitsandbytes' 4-bit checkpoints can be read. Use the original model, with --quantize nf4 or int8."
    )


def is_skipped(config: dict[str, Any], module: str) -> bool:
    """Whether config.json says that a module was left in 16 bits. Plans rely on this; loading asks the tensors."""
    patterns = config["quantization_config"].get("llm_int8_skip_modules") or []
    return any(re.match(rf"(?:{pattern})(\.|$)", module) or module.endswith(pattern) for pattern in patterns)


class QuantizedTensors(Tensors):
    """To `shapes` and `read`, a quantized tensor is the matrix that it stands for."""

    def __init__(self, files: list[Path]) -> None:
        super().__init__(files)
        states = [name for name in self.shapes if STATE in name]
        self.states = {name.partition(STATE)[0]: json.loads(self.read_raw(name).tobytes()) for name in states}
        self.shapes = {name: shape for name, shape in self.shapes.items() if not re.search(r"\.weight\.", name)}
        self.shapes |= {name: tuple(state["shape"]) for name, state in self.states.items()}
        self.kernel = functools.lru_cache(1)(self._kernel)  # Rows are often read a few at a time.

    def read(self, name: str, index: Any = ()) -> np.ndarray:
        if name not in self.states:
            return super().read(name, index)
        rows, *columns = np.index_exp[index] or [slice(None)]
        kernel = jax.tree.map(lambda array: array[:, rows], self.kernel(name))
        with jax.set_mesh(None):  # On this host alone.
            return np.asarray(jax.jit(dequantize)(kernel)).T[:, *columns]

    def _kernel(self, name: str) -> QuantizedKernel:
        """On the host."""
        state = self.states[name]
        outputs, inputs = state["shape"]
        require(inputs % 2 == 0, f"{name} has an odd number of inputs, which is not implemented in 4 bits.")
        parts = [".absmax", ".quant_map", *[".nested_absmax", ".nested_quant_map"] * ("nested_offset" in state)]
        require(all(name + part in self.files for part in parts), f"The checkpoint lacks one of {name}'s {parts}.")
        scales, codebook, *nested = (self.read_raw(name + part) for part in parts)
        if nested:  # Double quantization: the scales are themselves 8-bit codes.
            outer = nested[0].repeat(state["nested_blocksize"])[: len(scales)]
            scales = nested[1][scales] * outer + np.float32(state["nested_offset"])
        packed = self.read_raw(name).ravel().view(np.uint8)[: math.prod(state["shape"]) // 2]
        scales = scales_by_group(scales, (inputs, outputs), state["blocksize"])
        codes: Any = packed.reshape(outputs, -1).T
        return QuantizedKernel(codes, scales, tuple(codebook.tolist()), jnp.dtype(state["dtype"]))
