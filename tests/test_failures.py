"""Expected failures end in one message, before any long work."""

import http.server
import shutil
import threading

import jax.numpy as jnp
import pytest
import tiny

from doran_jax.files import new_folder
from doran_jax.ops import capacity
from doran_jax.runs import loading, train


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        gated = "gated" in self.path
        self.send_response(403 if gated else 404)
        self.send_header("X-Error-Code", "GatedRepo" if gated else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("some/gated", "is gated"),
        ("some/absent", "neither a folder nor"),
        ("some/unreachable", "could not be downloaded"),
    ],
)
def test_a_model_that_the_hub_will_not_give(model, message, sums, tmp_path, monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.delenv("HF_HUB_OFFLINE")
        if "unreachable" in model:
            server.server_close()
        else:
            threading.Thread(target=server.serve_forever, daemon=True).start()
        output = tiny.finish(tiny.spawn("train", "--model", model, "--data.train", sums, "--workdir", tmp_path), False)
        if "unreachable" not in model:
            server.shutdown()
    assert output.startswith("error: ") and message in output and "Traceback" not in output


def test_a_mistyped_data_file_leaves_no_run_folder(flags, tmp_path):
    changes = ["--data.train", "absent.csv", "--data.template", "chat", "--workdir", tmp_path / "run"]
    assert "absent.csv does not exist" in tiny.refusal("train", *flags, *changes) and not any(tmp_path.iterdir())


def test_a_folder_that_cannot_be_made(flags, tmp_path):
    (tmp_path / "file").touch()
    assert str(tmp_path / "file") in tiny.refusal("train", *flags, "--workdir", tmp_path / "file/run")


def test_a_folder_that_cannot_be_written_is_found_before_evaluating(trained, tmp_path, monkeypatch):
    (tmp_path / ".writable").mkdir()  # Permissions would not stop root.
    monkeypatch.delattr(loading.Run, "evaluate")
    assert str(tmp_path) in tiny.refusal("eval", "--run", trained, "--workdir", tmp_path)


def test_an_empty_output_folder_is_filled_in_place_and_only_on_success(tmp_path):
    """It may be a mount point, which cannot be replaced."""
    inode = tmp_path.stat().st_ino
    with pytest.raises(KeyError), new_folder(str(tmp_path)) as folder:
        (folder / "half").touch()
        raise KeyError
    with new_folder(str(tmp_path)) as folder:
        (folder / "whole").touch()
    assert [path.name for path in tmp_path.iterdir()] == ["whole"] and tmp_path.stat().st_ino == inode


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "config.json"])
def test_a_model_with_a_truncated_file(name, flags, llama, tmp_path):
    file = shutil.copytree(llama, tmp_path / "model") / name
    file.write_bytes(file.read_bytes()[:-40])
    assert str(file.parent) in tiny.refusal("train", *flags, "--model", file.parent, "--workdir", tmp_path / "run")


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("x = 1", "does not define get_config()"),
        ("def get_config():\n    return Confg()", "line 2: NameError"),
        ("import doran_jax\ndoran_jax.Config(stepz=1)", "line 2: TypeError"),
    ],
)
def test_a_mistake_in_a_config_file(code, message, tmp_path):
    (tmp_path / "mine.py").write_text(code)
    assert message in tiny.refusal("train", "--config", tmp_path / "mine.py")


def test_a_containers_memory_limit_counts(tmp_path):
    files = {"proc/self/cgroup": "0::/job/step", "sys/fs/cgroup/job/memory.max": "5000"}
    for name, text in (files | {"sys/fs/cgroup/job/step/memory.max": "max"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert capacity.host_memory(tmp_path) == 5000 < capacity.host_memory(tmp_path / "absent")


def test_running_out_of_memory_after_all(flags, monkeypatch):
    monkeypatch.setattr(train, "train", lambda _: jnp.zeros(2**47, "uint8").block_until_ready())
    assert "out of memory" in tiny.refusal("train", *flags)


def test_output_that_nobody_reads_ends_quietly():
    closed_pipe = "import os; reader, writer = os.pipe(); os.close(reader); os.dup2(writer, 1)"
    process = tiny.spawn("kan", "--help", code=f"{closed_pipe}; from doran_jax.cli import program; program()")
    assert tiny.finish(process, succeeds=False) == "" and process.returncode == 141
