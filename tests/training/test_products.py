"""Transposing a factor changes the form of a weight's gradient, and not its value."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from actbench.models.rewriting import within
from actbench.training.cpu import TRANSPOSING
from actbench.training.program import Program
from tests.small import ONE_ARM


def is_rewritten(jaxpr):
    return any(TRANSPOSING.matches(each) for equation in jaxpr.eqns for each in (equation, *within(equation)))


def gradient(weights, x, upstream):
    return jax.grad(lambda weights: jnp.sum(x @ weights * upstream))(weights)


def in_a_loop(weights, x, upstream):
    return jax.lax.scan(lambda _, batch: (None, gradient(weights, *batch)), None, (x[None], upstream[None]))[1][0]


def arrays(rows, n_in, n_out, dtype=np.float32):
    random = np.random.default_rng(0)
    return [random.normal(size=shape).astype(dtype) for shape in ((n_in, n_out), (rows, n_in), (rows, n_out))]


@pytest.mark.parametrize("function", [gradient, in_a_loop])
@pytest.mark.parametrize(
    ("shape", "left_is_copied"),
    [
        *((small, True) for small in [(20, 7, 9), (20, 9, 9), (50, 30, 2), (1, 1, 1)]),
        *((clashing, True) for clashing in [(100, 64, 512), (100, 512, 64), (40, 512, 512)]),
        ((200, 100, 3), False),
    ],
)
def test_the_gradient_is_numpys(function, shape, left_is_copied):
    weights, x, upstream = arrays(*shape)
    rewritten = jax.jit(functools.partial(TRANSPOSING.call, function))
    assert "contracting_dims = [0] x [0]" in jax.jit(function).lower(weights, x, upstream).as_text()
    assert is_rewritten(jax.make_jaxpr(function)(weights, x, upstream).jaxpr)
    assert ("contracting_dims = [0] x [0]" not in rewritten.lower(weights, x, upstream).as_text()) == left_is_copied
    with jax.default_matmul_precision("highest"):
        found = rewritten(weights, x, upstream)
    np.testing.assert_allclose(found, x.astype(float).T @ upstream.astype(float), atol=5e-5, rtol=1e-5)


@pytest.mark.parametrize("kind", [(200, 3, 100), (128, 784, 256), (200, 128, 341), (20, 7, 9, jnp.bfloat16)], ids=str)
def test_other_products_stay_as_they_are(kind):
    assert not is_rewritten(jax.make_jaxpr(gradient)(*arrays(*kind)).jaxpr)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only the CPU's products are rewritten")
def test_a_single_run_transposes_its_gradients(small):
    (arm,) = small.plan(*ONE_ARM).arms
    workload, job = arm.job(arm.record.swap, 0)
    program = Program(workload)
    text = program.full_chunk.jitted.lower(*program.chunk_arguments(job)).as_text()
    assert "dot_general" in text
    assert "contracting_dims = [0] x [0]" not in text
