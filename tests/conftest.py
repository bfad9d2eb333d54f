import importlib.metadata
import os
import tempfile

# Before JAX starts: the CPU unless another device is asked for, no network, and caches that are not the user's.
os.environ["JAX_PLATFORMS"] = os.environ.get("DORAN_TEST_PLATFORMS", "cpu")
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The workers share a GPU.
os.environ["XDG_CACHE_HOME"] = (_cache := tempfile.TemporaryDirectory()).name
os.environ["HF_HOME"] = _cache.name
os.environ["TFDS_DATA_DIR"] = os.path.join(_cache.name, "tfds")
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_ETAG_TIMEOUT"] = "10"  # For the tests' own hub, on loopback.
os.environ["OMP_NUM_THREADS"] = "1"  # PyTorch's threads would spin on the other worker's core.
# Tiny models take far longer to compile than to run. This skips only LLVM's passes, not XLA's own.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
if importlib.metadata.version("jaxlib").startswith("0.10."):  # Its older code generator halves that time again.
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"

import jax
import pytest
import tiny
from hypothesis import settings

from doran_jax.ops import allocator

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="module", autouse=True)
def room_for_programs():
    allocator.release_programs()


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny.language_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def sums(tmp_path_factory):
    return tiny.write_rows(tmp_path_factory.mktemp("data") / "sums.jsonl", tiny.sums(40))


@pytest.fixture(scope="session")
def flags(llama, sums):
    """A short float32 run. Tests that only add to these flags share its compiled step."""
    return [
        *("--model", llama, "--data.train", sums, "--dtype", "float32", "--batch-size", 8, "--steps", 12),
        *("--data.template", "plain", "--adapter.targets", "q", "v", "--adapter.dropout", 0.05),
        *("--adapter.rank", 4, "--adapter.alpha", 6, "--optim.learning-rate", 0.02, "--checkpoint-every", 4),
    ]


@pytest.fixture(scope="session")
def trained(flags, sums, tmp_path_factory):
    """A finished DoRAN run. Tests must not change it."""
    folder = tmp_path_factory.mktemp("trained") / "run"
    tiny.doran("train", *flags, "--data.eval", sums, "--workdir", folder)
    return folder


@pytest.fixture(scope="session")
def vit(tmp_path_factory):
    return tiny.vision_model(tmp_path_factory.mktemp("vit"))


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my photos")
    tiny.photos(folder / "train", 7, seed=0)
    tiny.photos(folder / "test", 3, seed=1)
    return folder


@pytest.fixture(scope="session")
def vision_flags(vit, photos):
    return [
        *("--model", vit, "--data.train", photos, "--dtype", "float32", "--batch-size", 8, "--steps", 12),
        *("--adapter.rank", 4, "--adapter.alpha", 6, "--optim.learning-rate", 0.02, "--checkpoint-every", 4),
    ]
