"""The models that can be loaded. Each file here lists its own in `FAMILIES`, and is found without being named."""

import functools
import importlib
import pkgutil

from doran_jax.hub.family import Family


@functools.cache
def by_model_type() -> dict[str, Family]:
    modules = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    return {kind: family for module in modules for family in module.FAMILIES for kind in family.model_types}
