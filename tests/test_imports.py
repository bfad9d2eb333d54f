"""Imports point one way, as docs/architecture.md says."""

import ast
import graphlib

import tiny

ABOVE = {"cli": 7, "studies": 6, "runs": 5, "training": 3, "tasks": 3, "hub": 2, "ops": -1}
"""A package may import only lower ones. Those not listed import none, apart from BORROWED."""
BORROWED = {("doran_jax.adapters.hypernetwork", "doran_jax.kan.bases")}


def imports():
    files = {
        ".".join(path.relative_to(tiny.ROOT).with_suffix("").parts): path
        for path in (tiny.ROOT / "doran_jax").rglob("[!_]*.py")
    }
    graph = {}
    for module, path in files.items():
        statements = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        named = {name for s in statements for alias in s.names for name in (s.module, f"{s.module}.{alias.name}")}
        graph[module] = named & files.keys()
    return graph


def package(module):
    return module.split(".")[1] if module.count(".") > 1 else None


def test_no_modules_import_each_other():
    graph = imports()
    assert "doran_jax.training.fit" in graph["doran_jax.runs.train"]
    assert set(graphlib.TopologicalSorter(graph).static_order()) == graph.keys()


def test_packages_import_only_lower_ones():
    upwards = {
        (module, used)
        for module, every in imports().items()
        for used in every
        if package(used) not in (None, package(module)) and ABOVE.get(package(used), 0) >= ABOVE.get(package(module), 0)
    }
    assert upwards == BORROWED
