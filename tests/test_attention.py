"""Every attention back end, and the chunked loss, against their plain formulas."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny

from doran_jax.data.text.example import Example
from doran_jax.data.text.packing import pack
from doran_jax.models.context import Context
from doran_jax.ops import attention, backend, cross_entropy, fused_attention
from doran_jax.ops.mask import TreeMask, with_prefix_keys

KERNELS = {
    "portable": attention.portable,
    "cudnn's wrapper": functools.partial(fused_attention.cudnn, implementation="xla"),
    "splash, interpreted": functools.partial(fused_attention.splash, interpret=True),
}
RECOMPUTING = dataclasses.replace(backend.GPU, stored_attention_keys=0, attention_band=100)


def plain(q, k, v, mask):
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[1], axis=1) for x in (k, v))
    scores = jnp.einsum("rqhd,rhkd->rhqk", q, k) / np.sqrt(q.shape[-1])
    return jnp.einsum("rhqk,rhkd->rqhd", jax.nn.softmax(scores, where=mask[:, None]), v)


def ancestors_by_walking(rows, window):
    """A token's parent is the last one before it at the position above."""
    mask = np.zeros((*rows.positions.shape, rows.positions.shape[1]), bool)
    for row, positions in enumerate(rows.positions):
        path = []
        for slot, position in enumerate(positions):
            path = [*path[:position], slot]
            mask[row, slot, path[-window:] if window else path] = True
    return mask


@pytest.mark.parametrize(
    ("kernel", "record", "block_scores", "window", "prefix"),
    [
        *((kernel, backend.CPU, 2**20, None, 0) for kernel in KERNELS),
        ("cudnn's wrapper", backend.GPU, 2**20, 40, 3),
        ("portable", RECOMPUTING, 2**20, 40, 3),
        ("portable", RECOMPUTING, 0, 40, 3),  # In loops, as for long rows.
    ],
)
def test_kernels_honour_the_packing_mask(kernel, record, block_scores, window, prefix, monkeypatch):
    monkeypatch.setattr(attention, "BLOCK_SCORES", block_scores)
    monkeypatch.setattr(attention, "LEAST_BLOCK", 32)
    draw, length = np.random.default_rng(0), 331
    examples = [Example(draw.integers(0, 2, size), np.arange(size) > 0) for size in (200, 90, 120, 60, 70)]
    rows = pack(examples, length).rows
    mask = with_prefix_keys(Context.of_trees(rows.positions, rows.subtree_end).within(window).mask, prefix)
    dense = np.pad(ancestors_by_walking(rows, window), ((0, 0), (0, 0), (prefix, 0)), constant_values=True)
    q, upstream = draw.standard_normal((2, 2, length, 4, 16), np.float32)
    k, v = draw.standard_normal((2, 2, 2, prefix + length, 16), np.float32)

    @functools.partial(jax.jit, static_argnums=0)
    def with_gradients(function, mask):
        out, pull_back = jax.vjp(lambda *qkv: function(*qkv, mask), q, k, v)
        return out, pull_back(upstream)

    with backend.use(record):
        actual = with_gradients(functools.partial(KERNELS[kernel], dtype="float32"), mask)
    tiny.assert_trees_close(actual, with_gradients(plain, dense), atol=2e-5)


def test_memory_is_linear_in_the_row():
    def temporaries(length):
        x, ends = jax.ShapeDtypeStruct((1, length, 2, 64), "float32"), jax.ShapeDtypeStruct((1, length), "int32")

        def loss(x, ends):
            keys = x.swapaxes(1, 2)
            return (attention.attend(x, keys, keys, TreeMask(ends, ends, ends), "bfloat16") ** 2).sum()

        program = jax.jit(jax.grad(loss), compiler_options=backend.CPU.compiler_options).lower(x, ends).compile()
        return program.memory_analysis().temp_size_in_bytes

    assert temporaries(65536) < 9 * temporaries(8192) < 9 * 8192**2


@pytest.mark.parametrize(("vocabulary", "count"), [(50, 1), (2048, 7), (2500, 20)])
def test_chunked_log_probabilities(vocabulary, count):
    draw = np.random.default_rng(0)
    hidden, table = draw.standard_normal((2, 20, 8), np.float32), draw.standard_normal((vocabulary, 8), np.float32)
    targets, weights = draw.integers(0, vocabulary, (2, 20)), draw.random((2, 20)) * (np.arange(20) < count)

    def ours(hidden, table):
        return (cross_entropy.target_log_probs(hidden, table, targets, jnp.int32(count), "float32") * weights).sum()

    def whole(hidden, table):
        return (
            jnp.take_along_axis(jax.nn.log_softmax(hidden @ table.T), targets[..., None], -1)[..., 0] * weights
        ).sum()

    actual, expected = (jax.jit(jax.value_and_grad(loss, (0, 1)))(hidden, table) for loss in (ours, whole))
    tiny.assert_trees_close(actual, expected, rtol=1e-5, atol=1e-5)


def test_a_confident_prediction_over_a_float32_table_has_no_negative_loss_and_no_gradient():
    table = np.random.default_rng(0).standard_normal((300, 64), np.float32)
    targets = np.arange(40).reshape(2, 20)

    def loss(hidden, table):
        return -cross_entropy.target_log_probs(hidden, table, targets, jnp.int32(20), "bfloat16")

    hidden = 3 * table[targets]
    assert 0 <= jax.jit(loss)(hidden, table).min() <= jax.jit(loss)(hidden, table).max() < 1e-6
    gradients = jax.jit(jax.grad(lambda *inputs: loss(*inputs).sum(), (0, 1)))(hidden, table)
    assert max(np.abs(gradient).max() for gradient in gradients) < 1e-6
