"""LoRA and DoRA adapters in PEFT's format."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from doran_jax.config import AdapterConfig
from doran_jax.errors import require
from doran_jax.files import write_json
from doran_jax.hub.factors import Factors, joined, part_of
from doran_jax.hub.pretrained import Pretrained
from doran_jax.hub.source import Source
from doran_jax.hub.tensors import Tensors, write_tensors
from doran_jax.structs import TABLES
from doran_jax.trees import Tree, by_path, parent

PREFIX = "base_model.model."
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

UNDERSTOOD = {
    *("r", "lora_alpha", "use_rslora", "use_dora", "peft_type", "bias", "init_lora_weights", "modules_to_save"),
    "trainable_token_indices",
    # These only choose modules, which the tensors' names tell us.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    # These do not change a trained adapter's outputs.
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"),
    *("lora_dropout", "megatron_core", "qalora_group_size", "runtime_config", "eva_config"),
}


class Adapter(NamedTuple):
    factors: dict[str, Factors]
    head: dict[str, Any]
    token_rows: dict[str, dict[str, Any]]
    """By table and token id."""
    config: AdapterConfig

    @property
    def tree(self) -> Tree:
        """As this project's `lora` and `dora` have it."""
        kernels = {
            module: {"a": a, "b": b} | ({} if magnitude is None else {"m": magnitude})
            for module, (a, b, magnitude) in self.factors.items()
        }
        return {"kernels": kernels, "weights": self.head, "token_rows": self.token_rows}


def write_adapter(folder: Path, pretrained: Pretrained, adapter: Adapter, norms: Callable[[str], Any]) -> None:
    """`norms(module)` are a frozen kernel's column norms, for a part of a fused matrix that is not adapted."""
    factors, head, token_rows, config = adapter
    tensors = {PREFIX + pretrained.family.module_name(path): leaf.T for path, leaf in head.items()}
    every, shapes = _modules(pretrained), _matrices(pretrained)
    modules = {name: parts for name, parts in every.items() if factors.keys() & parts}
    rank = config.r * max(len(factors.keys() & parts) for parts in modules.values())
    use_dora = any(leaves.magnitude is not None for leaves in factors.values())

    def unchanged(module: str) -> Factors:
        inputs, outputs = shapes[module]
        return Factors(np.zeros((inputs, 0)), np.zeros((0, outputs)), norms(module) if use_dora else None)

    for name, parts in modules.items():
        leaves = joined([factors.get(part) or unchanged(part) for part in parts], list(parts.values()), rank)
        tensors |= {key: leaf.T for key, leaf in zip(_keys(name), leaves, strict=True) if leaf is not None}
    for table, rows in token_rows.items():
        tensors[_rows_key(pretrained, table)] = np.stack(list(rows.values()))
    write_tensors(folder / WEIGHTS, {key: np.ascontiguousarray(leaf, np.float32) for key, leaf in tensors.items()})
    # An image encoder's modules have the same short names.
    targets = sorted(modules) if pretrained.family.is_multimodal else _shortest_names(set(modules), set(every), ".")
    token_ids = {_table_name(pretrained, table): list(map(int, rows)) for table, rows in token_rows.items()}
    settings = {
        "peft_type": "LORA",
        "task_type": None if head else "CAUSAL_LM",
        "modules_to_save": sorted({_module_name(pretrained, parent(path)) for path in head}) or None,
        "base_model_name_or_path": pretrained.source.name,
        "revision": pretrained.source.commit,
        "r": rank,
        "lora_alpha": config.scale * rank if rank != config.r else config.alpha or config.r,
        "lora_dropout": config.dropout or 0.0,
        "use_dora": use_dora,
        "target_modules": targets,
        "inference_mode": True,
    }
    write_json(folder / CONFIG, settings | ({"trainable_token_indices": token_ids} if token_ids else {}))


def read_adapter(source: Source, pretrained: Pretrained) -> Adapter:
    name = source.name
    settings = source.json(CONFIG)
    config = _adapter_config(settings, name)
    tensors = Tensors([source.folder(WEIGHTS) / WEIGHTS])
    head = pretrained.read_head(tensors, PREFIX)
    factors: dict[str, Factors] = {}
    unread = set(tensors.shapes) - {PREFIX + pretrained.family.module_name(path) for path in head}
    shapes = _matrices(pretrained)
    for module, parts in _modules(pretrained).items():
        inputs, outputs = shapes[next(iter(parts))][0], sum(map(len, parts.values()))
        keys = _keys(module)[: 3 if config.method == "dora" else 2]
        keys = [key.removesuffix(".weight") if key.removesuffix(".weight") in unread else key for key in keys]
        if keys[0] in unread:
            for key, shape in zip(keys, [(config.r, inputs), (outputs, config.r), (outputs,)], strict=False):
                found = tensors.shapes.get(key, "missing")
                require(found == shape, f"{name}: {key} is {found}, where {pretrained.source.name} needs {shape}.")
            a, b, *magnitude = (tensors.read(key).astype(np.float32).T for key in keys)
            whole = Factors(a, b, magnitude[0] if magnitude else None)
            factors |= {part: part_of(whole, rows) for part, rows in parts.items()}
            unread -= set(keys)
    token_rows: dict[str, dict[str, Any]] = {}
    for table in TABLES:
        if (key := _rows_key(pretrained, table)) in unread:
            ids = _token_ids(settings, _table_name(pretrained, table))
            require(len(ids) == tensors.shapes[key][0], f"{name}: {key} does not match trainable_token_indices.")
            if table in pretrained.names:  # PEFT also saves a tied head's rows, which are the embedding's.
                token_rows[table] = dict(zip(map(str, ids), tensors.read(key).astype(np.float32), strict=True))
            unread.remove(key)
    require(not unread, f"{name} holds tensors that are not implemented or not in this model: {sorted(unread)[:3]}.")
    require(factors, f"{name} adapts nothing.")
    tokens = tuple(sorted({int(id) for rows in token_rows.values() for id in rows}))
    targets = _shortest_names(set(factors), set(shapes), "/")
    return Adapter(factors, head, token_rows, config.with_given(targets=targets, tokens=tokens))


def _token_ids(settings: dict[str, Any], table: str) -> list[int]:
    ids = settings.get("trainable_token_indices") or []
    if isinstance(ids, list):
        return ids
    return next((listed for name, listed in ids.items() if table.endswith(name)), next(iter(ids.values())))


def _adapter_config(settings: dict[str, Any], name: str) -> AdapterConfig:
    refused = {key: value for key, value in settings.items() if value and key not in UNDERSTOOD}
    # Initialisations such as PiSSA also rewrite the base weights.
    implemented: dict[str, list[Any]] = {
        "peft_type": ["LORA"],
        "bias": ["none"],
        "init_lora_weights": [True, False, "gaussian", "orthogonal", "eva"],
    }
    refused |= {key: settings[key] for key, good in implemented.items() if settings.get(key, good[0]) not in good}
    require(not refused, f"{name} uses PEFT options that are not implemented: {refused}.")
    rank = settings["r"]
    alpha = settings["lora_alpha"] * (rank**0.5 if settings.get("use_rslora") else 1)
    return AdapterConfig(method="dora" if settings.get("use_dora") else "lora", rank=rank, alpha=alpha)


def _keys(module: str) -> list[str]:
    """PEFT itself saves a magnitude without `.weight`. It reads both, but transformers' own loader skips that one."""
    return [f"{PREFIX}{module}.{leaf}.weight" for leaf in ("lora_A", "lora_B", "lora_magnitude_vector")]


def _table_name(pretrained: Pretrained, table: str) -> str:
    return pretrained.family.module_name(table).removesuffix(".weight")


def _rows_key(pretrained: Pretrained, table: str) -> str:
    return f"{PREFIX}{_table_name(pretrained, table)}.token_adapter.trainable_tokens_delta"


def _module_name(pretrained: Pretrained, module: str) -> str:
    return pretrained.family.module_name(f"{module}/kernel").removesuffix(".weight")


def _modules(pretrained: Pretrained) -> dict[str, dict[str, np.ndarray]]:
    """Each linear layer of transformers' model, with the outputs that each of our kernels gives it."""
    outputs: dict[str, dict[str, int]] = {}
    for module, shape in _matrices(pretrained).items():
        outputs.setdefault(_module_name(pretrained, module), {})[module] = shape[1]
    return {
        name: {part: pretrained.rows[f"{part}/kernel"] if len(parts) > 1 else np.arange(parts[part]) for part in parts}
        for name, parts in outputs.items()
    }


def _matrices(pretrained: Pretrained) -> dict[str, tuple[int, ...]]:
    leaves = by_path(pretrained.shapes("float32"))
    return {parent(path): leaf.shape for path, leaf in leaves.items() if path.endswith("/kernel") and leaf.ndim == 2}


def _shortest_names(adapted: set[str], every: set[str], separator: str) -> list[str]:
    """The last part, such as `q_proj`, where that means exactly the adapted modules, and otherwise their full names."""
    short = {name.rpartition(separator)[2] for name in adapted}
    return sorted(short if adapted == {name for name in every if name.rpartition(separator)[2] in short} else adapted)
