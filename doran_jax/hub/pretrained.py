"""A pretrained model: its architecture from config.json alone, and its weights on request."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array

from doran_jax.errors import UserError, require
from doran_jax.hub import llama, vit
from doran_jax.hub.source import WEIGHT_FILES, Source
from doran_jax.hub.tensors import Tensors
from doran_jax.models.settings import Compute
from doran_jax.trees import Tree, by_path, map_by_path

FAMILIES = {kind: family for family in (llama.FAMILY, vit.FAMILY) for kind in family.model_types}
UNTRAINED_SHARE = 0.05
"""Of a row's length. Weight decay and rounding leave rows that were never trained only nearly zero, or equal."""


def load_model(name: str, dtype: str = "float32", revision: str | None = None) -> tuple[Any, Tree]:
    """Returns a Flax module and its parameters, from a hub name or a folder."""
    pretrained = Pretrained(name, revision)
    return pretrained.family.model(pretrained.arch, Compute(dtype)), pretrained.load(dtype)


class Pretrained:
    def __init__(self, name: str, revision: str | None = None) -> None:
        self.source = Source.find(name, revision)
        self.config = self.source.json("config.json")
        kind, quantized = self.config.get("model_type", ""), self.config.get("quantization_config")
        require(kind in FAMILIES, f"{name} has model_type {kind!r}; implemented: {', '.join(FAMILIES)}.")
        if quantized:
            method = quantized.get("quant_method", "bitsandbytes")
            raise UserError(f"{name} is already quantized ({method}). Use the original model.")
        self.family = FAMILIES[kind]
        self.arch = self.family.architecture(self.config)

    def shapes(self, dtype: str) -> Tree:
        """The parameter tree without its values. Matrices have `dtype`; vectors stay float32."""
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, dtype if x.ndim > 1 else x.dtype), self._template)

    def load(self, dtype: str, shardings: Tree = None) -> Tree:
        placed = by_path(shardings)
        return map_by_path(lambda path, leaf: self.read(path, leaf.dtype, placed.get(path)), self.shapes(dtype))

    def read(self, path: str, dtype: Any = None, sharding: NamedSharding | None = None) -> Array:
        """One parameter. With a sharding, this host reads only the slices that its own devices hold."""
        name, flipped = self.names[path], is_flipped(path)
        shape = self.tensors.shapes[name]
        if sharding is None:
            stored = jnp.asarray(self.tensors.read(name))
        else:
            axes = (*sharding.spec, *[None] * (len(shape) - len(sharding.spec)))
            layout = NamedSharding(sharding.mesh, PartitionSpec(*axes[:: -1 if flipped else 1]))
            stored = jax.make_array_from_callback(shape, layout, functools.partial(self.tensors.read, name))
        # Waiting keeps one tensor in flight, where dispatch would otherwise queue a second copy of the model.
        return _converter(flipped, jnp.dtype(dtype or stored.dtype), sharding)(stored).block_until_ready()

    def read_head(self, tensors: Tensors, prefix: str = "") -> dict[str, np.ndarray]:
        """As much of the family's classifier as `tensors` has."""
        names = {path: prefix + self.family.module_name(path) for path in self.family.head}
        return {path: tensors.read(name).T.astype(np.float32) for path, name in names.items() if name in tensors.shapes}

    def untrained_tokens(self, ids: Iterable[int]) -> tuple[int, ...]:
        """Those whose row, in either embedding table, is as good as zero or as good as another token's."""
        ids = sorted(ids)
        untrained = np.zeros(len(ids), bool)
        for name in (self.names[table] for table in ("embedding", "unembedding") if ids and table in self.names):
            rows = np.concatenate([self.tensors.read(name, slice(id, id + 1)) for id in ids]).astype(np.float32)
            squares, size = np.square(rows).sum(1), self.tensors.shapes[name][0]
            twins, mean_square = np.zeros(len(ids), int), 0.0
            for start in range(0, size, 4096):
                others = self.tensors.read(name, slice(start, min(start + 4096, size))).astype(np.float32)
                other_squares = np.square(others).sum(1, keepdims=True)
                twins += (other_squares + squares - 2 * others @ rows.T <= UNTRAINED_SHARE**2 * squares).sum(0)
                mean_square += other_squares.sum() / size
            untrained |= (twins > 1) | (squares < UNTRAINED_SHARE**2 * mean_square)
        return tuple(itertools.compress(ids, untrained))

    def stored_dtype(self) -> str:
        kernel = next(name for path, name in self.names.items() if is_flipped(path))
        return self.tensors.read(kernel, slice(1)).dtype.name

    def fingerprint(self) -> str:
        return self.tensors.fingerprint([self.names[path] for path in sorted(self.names)])

    @functools.cached_property
    def tensors(self) -> Tensors:
        return Tensors.of_model(self.source.folder(*WEIGHT_FILES))

    @functools.cached_property
    def names(self) -> dict[str, str]:
        """Each parameter's name in the checkpoint."""
        names = {}
        for path, leaf in by_path(self._template).items():
            candidates = self.family.candidate_names(path)
            name = next((name for name in candidates if name in self.tensors.shapes), None)
            if name is None:
                raise UserError(f"{self.source.name} has no tensor {candidates[0]}.")
            stored, expected = self.tensors.shapes[name], leaf.shape[:: -1 if is_flipped(path) else 1]
            require(stored == expected, f"{name} has shape {stored}, but config.json implies {expected}.")
            names[path] = name
        return names

    @functools.cached_property
    def _template(self) -> Tree:
        model, example = self.family.model(self.arch, Compute()), self.family.example_input(self.arch)
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            return jax.eval_shape(lambda: model.init(jax.random.key(0), example))["params"]


class StoredWeights(Mapping[str, Array]):
    """A model's parameters by path, in the checkpoint's own precision, read afresh at each look-up."""

    def __init__(self, pretrained: Pretrained) -> None:
        self.pretrained = pretrained

    def __getitem__(self, path: str) -> Array:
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
