import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

import doran_jax
from doran_jax.data.order import batch_indices
from doran_jax.data.text.example import Example
from doran_jax.data.text.packing import pack
from doran_jax.models.context import Context
from doran_jax.tasks.packed_text import PackedText
from doran_jax.tasks.training_data import RowShape
from doran_jax.trees import by_path, split_rows


def example(tokens, first_supervised=1):
    return Example(np.array(tokens, np.int32), np.arange(len(tokens)) >= first_supervised)


examples = st.builds(example, st.lists(st.sampled_from([0, 1, 256]), min_size=2, max_size=9), st.integers(1, 9))


@given(st.lists(examples, min_size=1, max_size=14), st.sampled_from([9, 12, 40]))
def test_every_supervised_token_is_predicted_from_exactly_its_own_prefix(batch, length):
    rows, entries = pack(batch, length, multiple=2)
    visible = np.asarray(Context.of_trees(rows.positions, rows.subtree_end).mask.dense())
    counted = np.zeros(rows.weights.shape)
    for (tokens, supervised, _), (row, own) in zip(batch, entries, strict=True):
        for position, entry in zip(np.flatnonzero(supervised), own, strict=True):
            seen = visible[row, rows.sources[row, entry]]
            assert rows.targets[row, entry] == tokens[position]
            assert rows.tokens[row, seen].tolist() == tokens[:position].tolist()
            assert rows.positions[row, seen].tolist() == list(range(position))
            counted[row, entry] += 1
    np.testing.assert_array_equal(rows.weights, counted)
    assert len(rows.tokens) % 2 == 0


def test_a_shared_prefix_is_stored_once():
    assert len(pack([example([*range(20), 100 + ending]) for ending in range(10)], 30).rows.tokens) == 1


BATCH = [
    example([5, 6, 7, 8, 9, 10], 3),
    example([5, 6, 7, 8, 9, 10], 3),  # A duplicate.
    example([5, 6, 7, 8], 1),  # A prefix, supervised where the others are not.
    example([5, 6, 11, 12, 13], 2),
    example([14, 15, 16, 17, 18, 19, 20], 6),
    example([21, 6, 7], 3),  # Nothing supervised.
]


def packed_loss_and_gradient(model, base, adapter, config, batch, rows, length, halves=False):
    micro_batches = split_rows(pack(batch, length, rows // 2 if halves else rows).rows, rows)
    assert not halves or [len(part.tokens) for part in micro_batches] == [rows, rows // 2]
    return tiny.loss_and_gradient(model, base, adapter, config, micro_batches)


@pytest.fixture(scope="module")
def unpacked(llama):
    (model, base), config = doran_jax.load_model(str(llama)), doran_jax.AdapterConfig(heads=4)
    adapter = tiny.perturbed(doran_jax.init(jax.random.key(0), base, config))
    tokens, supervised = (np.stack([np.pad(e[field], (0, 7 - len(e.tokens))) for e in BATCH]) for field in (0, 1))

    def loss(adapter):
        logits = model.apply({"params": doran_jax.merge(doran_jax.attach(base, adapter, config))}, tokens)
        chosen = jnp.take_along_axis(jax.nn.log_softmax(logits[:, :-1]), tokens[:, 1:, None], -1)[..., 0]
        return -chosen.mean(where=supervised[:, 1:])

    return (model, base, adapter, config), jax.jit(jax.value_and_grad(loss))(adapter)


@pytest.mark.parametrize(("rows", "length", "remat"), [(1, 7, False), (2, 9, True), (1, 32, False)])
def test_packing_and_micro_batching_change_neither_loss_nor_gradient(unpacked, rows, length, remat):
    (model, *rest), expected = unpacked
    model = model.clone(compute=type(model.compute)(remat=remat))
    tiny.assert_trees_close(packed_loss_and_gradient(model, *rest, BATCH, rows, length), expected, rtol=1e-4, atol=1e-5)


def test_a_half_micro_batch_at_the_end_counts_in_full(unpacked):
    result = packed_loss_and_gradient(*unpacked[0], BATCH, rows=2, length=9, halves=True)
    tiny.assert_trees_close(result, unpacked[1], rtol=1e-4, atol=1e-5)


def test_bfloat16_is_close_to_float32(unpacked, llama):
    (_, _, adapter, config), (expected_loss, expected) = unpacked
    loss, gradient = packed_loss_and_gradient(
        *doran_jax.load_model(str(llama), "bfloat16"), adapter, config, BATCH, 1, 32
    )
    ours, theirs = (
        np.concatenate([np.ravel(leaf) for leaf in by_path(tree).values()]) for tree in (gradient, expected)
    )
    assert loss == pytest.approx(float(expected_loss), rel=0.01)
    assert np.linalg.norm(ours - theirs) < 0.05 * np.linalg.norm(theirs)


def test_a_batch_with_nothing_supervised_gives_zeros(unpacked):
    result = packed_loss_and_gradient(*unpacked[0], BATCH[-1:] * len(BATCH), 1, 32)
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(result))


def test_each_epoch_visits_each_example_once_in_a_new_order():
    first, second = (np.concatenate([batch_indices(10, 4, 7, step + s) for s in range(3)]) for step in (1, 4))
    assert sorted(first) == sorted(second) == list(range(10))
    assert first.tolist() != second.tolist()


@given(st.lists(st.sampled_from([3, 9, 40, 200, 700]), min_size=1, max_size=12), st.sampled_from([1, 2]))
def test_rows_of_several_lengths_hold_each_example_once_and_each_host_only_its_own(sizes, hosts):
    batch = [example([index + 1] * size) for index, size in enumerate(sizes)]
    shapes = [RowShape(64, 4 * hosts, 2 * hosts), RowShape(224, hosts, hosts), RowShape(704, hosts, hosts)]
    data, counted = PackedText(batch, None), np.zeros(len(batch) + 1)
    for host in np.eye(hosts, dtype=bool):
        micro_batches = data.batch(range(len(batch)), 1, shapes, host).micro_batches
        for micro in micro_batches:
            np.add.at(counted, micro.rows.targets, micro.rows.weights)
            assert not micro.rows.weights.reshape(hosts, -1)[~host].any()
    assert counted[1:].tolist() == [size - 1 for size in sizes]
    assert micro_batches[0].rows.tokens.shape[1] == min(s.length for s in shapes if s.length >= max(sizes))


def test_one_long_row_lengthens_only_its_own_step(flags, tmp_path):
    data = tiny.write_rows(tmp_path / "rows.jsonl", [*tiny.sums(63), {"prompt": "x" * 600, "completion": "y"}])
    tiny.doran("train", *flags, "--data.train", data, "--steps", 8, "--workdir", tmp_path / "run")
    computed = sorted(row["computed_tokens"] for row in tiny.read_rows(tmp_path / "run/metrics.jsonl"))
    assert computed[-2] < 300 and computed[-1] > 600
