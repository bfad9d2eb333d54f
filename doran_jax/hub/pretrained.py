"""A pretrained model: its architecture from config.json alone, and its weights on request."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array

from doran_jax.errors import UserError, require
from doran_jax.hub import bitsandbytes, families
from doran_jax.hub.source import WEIGHT_FILES, Source
from doran_jax.hub.tensors import Tensors
from doran_jax.mesh import for_each_array, put_slices
from doran_jax.models.settings import Compute
from doran_jax.ops.quantized import Weight, dequantize, quantize
from doran_jax.trees import Tree, by_path, map_by_path


def load_model(
    name: str, dtype: str = "float32", revision: str | None = None, quantize: str | None = None
) -> tuple[Any, Tree]:
    """Returns a Flax module and its parameters.

    Args:
        name: A model on the hub, or a folder.
        dtype: Of the matrices and the products: `float32` or `bfloat16`.
        revision: A branch or commit on the hub.
        quantize: `nf4` or `int8` stores the layers' kernels in 4 or 8 bits.

    >>> model, params = load_model("HuggingFaceTB/SmolLM2-135M")
    >>> model.apply({"params": params}, np.array([[1, 2, 3]])).shape == (1, 3, model.arch.vocabulary)
    True
    """
    pretrained = Pretrained(name, revision, quantize)
    return pretrained.family.model(pretrained.arch, Compute(dtype)), pretrained.load(dtype)


class Pretrained:
    def __init__(self, name: str, revision: str | None = None, quantize: str | None = None) -> None:
        self.source = Source.find(name, revision)
        self.config = self.source.json("config.json")
        self.family = families.family_of(self.config, name)
        require(quantize in (None, "nf4", "int8"), f"quantize is {quantize!r}; choose nf4 or int8.")
        self.stored_quantization = stored = bitsandbytes.stored_kind(self.config, name)
        require(not stored or quantize in (None, stored), f"{name} is already in {stored}. Leave out --quantize.")
        self.quantization = stored or quantize
        self.arch: Any = self.family.architecture(self.config)

    def setting(self, key: str) -> Any:
        """Of config.json, where a multimodal model has its language model's one level down."""
        return (self.config.get("text_config", {}) | self.config).get(key)

    def shapes(self, dtype: str) -> Tree:
        """The parameter tree without its values. Matrices have `dtype`; vectors stay float32."""

        def shape(path: str, leaf: jax.ShapeDtypeStruct) -> Any:
            if self._is_quantized(path):
                return _quantized_shapes(leaf.shape, str(self.quantization), dtype)
            return jax.ShapeDtypeStruct(leaf.shape, dtype if leaf.ndim > 1 else leaf.dtype)

        return map_by_path(shape, self._template)

    def load(self, dtype: str, sharding_of: Callable[[str], NamedSharding | None] = lambda path: None) -> Tree:
        return map_by_path(lambda path, leaf: self.weight(path, leaf.dtype, sharding_of(path)), self.shapes(dtype))

    def weight(self, path: str, dtype: Any, sharding: NamedSharding | None = None) -> Weight:
        """One parameter as the model takes it. A kernel is quantized as soon as it is read."""
        tensors, name = self.tensors, self.names[path]
        if isinstance(tensors, bitsandbytes.QuantizedTensors):
            if name not in tensors.states or not _is_projection(path):
                return self.read(path, dtype, sharding)
            kernel = jax.tree.map(lambda array: array[:, self.rows.get(path, slice(None))], tensors.kernel(name))
            if sharding is None:
                return jax.device_put(kernel)
            return jax.tree.map(put_slices, kernel, for_each_array(kernel, sharding))
        stored = self.read(path, dtype, sharding)
        if not self._is_quantized(path):
            return stored
        return jax.block_until_ready(_quantizer(stored.shape, str(self.quantization), stored.dtype, sharding)(stored))

    def read(self, path: str, dtype: Any = None, sharding: NamedSharding | None = None) -> Array:
        """One parameter as it is stored. With a sharding, this host reads only the slices that its devices hold."""
        flipped, shape = is_flipped(path), self._stored_shapes[path]
        if sharding is None:
            stored = jnp.asarray(self._read_slices(path, ()))
        else:
            axes = (*sharding.spec, *[None] * (len(shape) - len(sharding.spec)))
            layout = NamedSharding(sharding.mesh, PartitionSpec(*axes[:: -1 if flipped else 1]))
            stored = jax.make_array_from_callback(shape, layout, functools.partial(self._read_slices, path))
        # Waiting keeps one tensor in flight, where dispatch would otherwise queue a second copy of the model.
        return _converter(flipped, jnp.dtype(dtype or stored.dtype), sharding)(stored).block_until_ready()

    def _read_slices(self, path: str, index: tuple[slice, ...]) -> np.ndarray:
        if path not in self.rows:
            return self.tensors.read(self.names[path], index)
        rows = self.rows[path][index[:1]]
        span = slice(int(rows[0]), int(rows[-1]) + 1)
        return self.tensors.read(self.names[path], (span, *index[1:]))[rows - rows[0]]

    def read_head(self, tensors: Tensors, prefix: str = "") -> dict[str, np.ndarray]:
        """As much of the family's classifier as `tensors` has."""
        names = {path: prefix + self.family.module_name(path) for path in self.family.head}
        return {path: tensors.read(name).T.astype(np.float32) for path, name in names.items() if name in tensors.shapes}

    def stored_dtype(self) -> str:
        kernel = next(name for path, name in self.names.items() if is_flipped(path))
        return self.tensors.read(kernel, slice(1)).dtype.name

    @functools.cached_property
    def fingerprint(self) -> str:
        return self.tensors.fingerprint([self.names[path] for path in sorted(self.names)])

    @functools.cached_property
    def tensors(self) -> Tensors:
        reader = bitsandbytes.QuantizedTensors if self.stored_quantization else Tensors
        return reader.of_model(self.source.folder(*WEIGHT_FILES))

    @functools.cached_property
    def names(self) -> dict[str, str]:
        """Each parameter's name in the checkpoint."""
        names = {}
        for path, shape in self._stored_shapes.items():
            candidates = self.family.candidate_names(path)
            name = next((name for name in candidates if name in self.tensors.shapes), None)
            if name is None:
                raise UserError(f"{self.source.name} has no tensor {candidates[0]}.")
            stored, expected = self.tensors.shapes[name], (self.fused_size(path) or shape[0], *shape[1:])
            require(stored == expected, f"{name} has shape {stored}, but config.json implies {expected}.")
            names[path] = name
        return names

    @functools.cached_property
    def rows(self) -> dict[str, np.ndarray]:
        """For each parameter that is a part of a fused tensor, its rows there."""
        return self.family.fused_rows(self.arch, {path: shape[0] for path, shape in self._stored_shapes.items()})

    def fused_size(self, path: str) -> int:
        """The rows of the fused tensor that a parameter is a part of, or 0."""
        return self._fused_sizes[self.family.stored_name(path)]

    @functools.cached_property
    def _fused_sizes(self) -> Counter[str]:
        sizes: Counter[str] = Counter()
        for path, rows in self.rows.items():
            sizes[self.family.stored_name(path)] += len(rows)
        return sizes

    @functools.cached_property
    def _stored_shapes(self) -> dict[str, tuple[int, ...]]:
        return {path: leaf.shape[:: -1 if is_flipped(path) else 1] for path, leaf in by_path(self._template).items()}

    def _is_quantized(self, path: str) -> bool:
        if not (self.quantization and _is_projection(path)):
            return False
        module = self.family.module_name(path).removesuffix(".weight")
        return not (self.stored_quantization and bitsandbytes.is_skipped(self.config, module))

    @functools.cached_property
    def _template(self) -> Tree:
        model, example = self.family.model(self.arch, Compute()), self.family.example_input(self.arch)
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            return jax.eval_shape(lambda: model.init(jax.random.key(0), example))["params"]


class StoredWeights(Mapping[str, Array]):
    """A model's parameters by path, read afresh at each look-up.

    They have the checkpoint's own precision, or the values that quantizing gives them in a run of `dtype`.
    """

    def __init__(self, pretrained: Pretrained, dtype: str) -> None:
        self.pretrained, self.dtype = pretrained, dtype

    def __getitem__(self, path: str) -> Array:
        if self.pretrained.quantization and _is_projection(path):
            return jax.jit(dequantize)(self.pretrained.weight(path, self.dtype))
        return self.pretrained.read(path)

    def __iter__(self) -> Iterator[str]:
        return iter(self.pretrained.names)

    def __len__(self) -> int:
        return len(self.pretrained.names)


def is_flipped(path: str) -> bool:
    """PyTorch keeps a kernel's axes in the reverse of Flax's order."""
    return path.endswith("/kernel")


@functools.cache
def _converter(flipped: bool, dtype: jnp.dtype, sharding: NamedSharding | None) -> Any:
    return jax.jit(lambda x: (x.T if flipped else x).astype(dtype), out_shardings=sharding)


def _is_projection(path: str) -> bool:
    """What bitsandbytes would quantize: not the embeddings, the patches or a head."""
    return path.startswith("layers_") and path.endswith("/kernel")


@functools.cache
def _quantized_shapes(shape: tuple[int, ...], kind: str, dtype: Any) -> Tree:
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return jax.eval_shape(lambda w: quantize(w, kind, dtype), jax.ShapeDtypeStruct(shape, dtype))


@functools.cache
def _quantizer(shape: tuple[int, ...], kind: str, dtype: jnp.dtype, sharding: NamedSharding | None) -> Any:
    shardings = for_each_array(_quantized_shapes(shape, kind, dtype), sharding)
    return jax.jit(lambda w: quantize(w, kind, dtype), out_shardings=shardings)
