"""Real processes that are killed, signalled, or run out of disk."""

import random
import re
import signal
import socket
import time

import numpy as np
import pytest
import tiny

import doran_jax

STEPS = 150


def steps_logged(run):
    return (run / "metrics.jsonl").read_text().count("\n") if (run / "metrics.jsonl").exists() else 0


def wait_until(condition, *processes):
    deadline = time.monotonic() + 300
    while not condition():
        for process in processes:
            assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.001)


@pytest.fixture(scope="module")
def long_flags(flags, sums):
    return [*flags, "--steps", STEPS, "--checkpoint-every", 2, "--data.eval", sums, "--eval.no-exact-match"]


@pytest.fixture(scope="module")
def undisturbed(long_flags, tmp_path_factory):
    run = tmp_path_factory.mktemp("undisturbed")
    tiny.finish(tiny.spawn("train", *long_flags, "--checkpoint-every", STEPS, "--workdir", run))
    return run


def assert_finishes_identically(flags, run, undisturbed):
    tiny.finish(tiny.spawn("train", *flags, "--checkpoint-every", STEPS, "--workdir", run))
    assert [row["step"] for row in tiny.read_rows(run / "metrics.jsonl")] == list(range(1, STEPS + 1))
    assert tiny.losses(run) == tiny.losses(undisturbed)
    curve, expected = (
        [row.get("eval_loss") for row in tiny.read_rows(f / "metrics.jsonl")] for f in (run, undisturbed)
    )
    assert curve == expected and any(curve)
    for checkpoint in ("last", "best"):
        tiny.assert_trees_close(*(doran_jax.load_run(f, checkpoint=checkpoint).adapter for f in (run, undisturbed)))


def test_twenty_kills_change_nothing(long_flags, undisturbed, tmp_path):
    draw, during_a_save = random.Random(0), 0

    def saving():
        return any((tmp_path / "checkpoints").glob("*tmp*"))

    for attempt in range(20):
        process, target = (
            tiny.spawn("train", *long_flags, "--workdir", tmp_path),
            steps_logged(tmp_path) + draw.randint(1, 3),
        )
        if attempt % 7:
            wait_until(lambda: steps_logged(tmp_path) >= target, process)  # noqa: B023
        if attempt % 2:
            wait_until(saving, process)
        time.sleep(draw.uniform(0, 0.03 if attempt % 7 else 3))
        process.kill()
        tiny.finish(process, succeeds=False)
        during_a_save += saving()
    assert during_a_save >= 3
    assert_finishes_identically(long_flags, tmp_path, undisturbed)


def test_sigterm_and_ctrl_c_save_first(long_flags, undisturbed, tmp_path):
    for number in (signal.SIGTERM, signal.SIGINT):
        before = steps_logged(tmp_path)
        process = tiny.spawn("train", *long_flags, "--checkpoint-every", 1000, "--workdir", tmp_path)
        wait_until(lambda: steps_logged(tmp_path) > before, process)  # noqa: B023
        process.send_signal(number)
        assert "The same command resumes" in tiny.finish(process, succeeds=False)
        assert process.returncode == 128 + number
        assert (tmp_path / "checkpoints" / str(steps_logged(tmp_path))).exists()
    assert_finishes_identically(long_flags, tmp_path, undisturbed)


NO_ROOM_AT_STEP_FOUR = """
import resource, sys
from doran_jax.cli import main
from doran_jax.training.checkpoints import Checkpoints

def save(self, progress, save=Checkpoints.__call__):
    self._wait()
    if progress.step == 4:
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))
    save(self, progress)

Checkpoints.__call__ = save
main(sys.argv[1:])
"""


def test_a_failed_save_exits_non_zero_and_leaves_the_checkpoint_before(long_flags, undisturbed, tmp_path):
    output = tiny.finish(
        tiny.spawn("train", *long_flags, "--workdir", tmp_path, code=NO_ROOM_AT_STEP_FOUR), succeeds=False
    )
    assert re.search(r"^error: .*File too large", output, re.MULTILINE) and "Traceback" not in output, output
    assert [path.name for path in (tmp_path / "checkpoints").iterdir() if path.name.isdigit()] == ["2"]
    assert_finishes_identically(long_flags, tmp_path, undisturbed)


def two_hosts(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        cluster = ["--cluster.coordinator", f"127.0.0.1:{free.getsockname()[1]}", "--cluster.processes", 2]
    return [tiny.spawn(*arguments, *cluster, "--cluster.timeout", 20, "--cluster.process-id", id) for id in (0, 1)]


def test_two_hosts_survive_a_death_and_match_one(flags, sums, tmp_path):
    flags = [*flags, "--steps", 60, "--adapter.dropout", 0, "--optim.learning-rate", 3e-3, "--data.eval", sums]
    alone, run = tmp_path / "alone", tmp_path / "run"
    tiny.doran("train", *flags, "--workdir", alone)
    command = ["train", *flags, "--mesh.fsdp", 2, "--workdir", run]

    leader, follower = two_hosts(*command)
    wait_until(lambda: steps_logged(run) > 9, leader, follower)
    follower.kill()
    for process in (leader, follower):
        tiny.finish(process, succeeds=False)

    # One host's SIGTERM stops both at the same step.
    leader, follower = two_hosts(*command)
    wait_until(lambda: steps_logged(run) > 20, leader, follower)
    follower.terminate()
    assert "Stopped and saved" in tiny.finish(leader, succeeds=False)
    tiny.finish(follower, succeeds=False)

    from_leader, from_follower = map(tiny.finish, two_hosts(*command))
    assert "Resuming after step" in from_leader
    assert "Held-out loss" in from_leader and "Held-out loss" not in from_follower
    np.testing.assert_allclose(tiny.losses(run), tiny.losses(alone), atol=1e-4)
    assert tiny.read_rows(run / "predictions.jsonl") == tiny.read_rows(alone / "predictions.jsonl")
