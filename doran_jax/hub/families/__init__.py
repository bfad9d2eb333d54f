"""The models that can be loaded. Each file here lists its own in `FAMILIES`, and is found without being named."""

import importlib
import pkgutil
from typing import Any

from doran_jax.errors import require
from doran_jax.hub.family import Family


def family_of(config: dict[str, Any], name: str) -> Family:
    modules = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    families: list[Family] = [family for module in modules for family in module.FAMILIES]
    kind, known = config.get("model_type", ""), sorted({kind for family in families for kind in family.model_types})
    require(kind in known, f"{name} has model_type {kind!r}; implemented: {', '.join(known)}.")
    return next(family for family in families if kind in family.model_types and family.applies(config))
