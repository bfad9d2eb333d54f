import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

import doran_jax
from doran_jax.data.order import batch_indices
from doran_jax.data.text.encoding import Example
from doran_jax.data.text.packing import pack
from doran_jax.models.llama import Context
from doran_jax.tasks.language import LanguageTask
from doran_jax.tasks.task import Batch
from doran_jax.training.step import MicroBatches, Recipe, loss_and_gradient
from doran_jax.trees import by_path


def example(tokens, first_supervised=1):
    return Example(np.array(tokens, np.int32), np.arange(len(tokens)) >= first_supervised)


examples = st.builds(example, st.lists(st.sampled_from([0, 1, 256]), min_size=2, max_size=9), st.integers(1, 9))


@given(st.lists(examples, min_size=1, max_size=14), st.sampled_from([9, 12, 40]))
def test_every_supervised_token_is_predicted_from_exactly_its_own_prefix(batch, length):
    rows, entries = pack(batch, length, multiple=2)
    visible = np.asarray(Context.of_trees(rows.positions, rows.subtree_end).visible)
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
    packed = pack(batch, length, rows // 2 if halves else rows).rows
    micro_batches = MicroBatches.of(Batch(packed, packed.weights.sum(), {}), rows, len(batch), halves)
    assert not halves or (micro_batches.count, micro_batches.halves) == (1, 1)
    step = jax.jit(loss_and_gradient, static_argnums=0)
    return step(Recipe(model, LanguageTask.loss, config), base, adapter, micro_batches, jax.random.key(0))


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
