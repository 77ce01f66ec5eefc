"""Ragged products are counted, and a costly operation that cannot be counted gives no FLOPs at all."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas, sparse
from jax.extend.core import Primitive
from jax.interpreters import ad

import actbench
from actbench import InputError, api
from actbench.models import MODELS, Network
from actbench.models.budget import count
from tests.models.building import SMALL, model_config, small_model_config
from tests.small import ONE_ARM

EXPERTS, WIDTH = 3, 8
homemade = Primitive("homemade")
homemade.def_abstract_eval(lambda x: x)
ad.deflinear2(homemade, lambda cotangent, _: [cotangent])


def beside(function):
    """Add the function's result to the signal, with no gradient through it."""
    return lambda x: x + function(jax.lax.stop_gradient(x))


def like(x):
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def squaring(x_ref, y_ref):
    y_ref[...] = x_ref[...] @ jnp.eye(x_ref.shape[1])


def logged(x):
    jax.debug.print("{}", x.sum())
    return x


UNCOUNTED = {
    "fft": lambda x: jnp.fft.fft(x).real,
    "cholesky": beside(lambda x: x @ jnp.linalg.cholesky(x.T @ x + jnp.eye(x.shape[1]))),
    "svd": beside(lambda x: jnp.linalg.svd(x, compute_uv=False).sum()),
    "custom_linear_solve": beside(lambda x: jnp.linalg.solve(x.T @ x, x.T).T),
    "bcoo_dot_general": lambda x: x @ sparse.eye(x.shape[1]),
    "pallas_call": beside(lambda x: pallas.pallas_call(squaring, like(x), interpret=True)(x)),
    "ffi_call": beside(lambda x: jax.ffi.ffi_call("kernel", like(x))(x)),
    "pure_callback": beside(lambda x: jax.pure_callback(np.tanh, like(x), x)),
    "while_loop": beside(lambda x: jax.lax.while_loop(lambda y: y.sum() > 9, lambda y: y @ x.T @ x, x)),
    "homemade": homemade.bind,
}
CHEAP = {
    "sorted": lambda x: jnp.sort(x) + jax.lax.top_k(x, 1)[0] + jnp.cumsum(x, 1) + jax.nn.logsumexp(x),
    "pooled": lambda x: nnx.max_pool(nnx.avg_pool(x[..., None], (2,), padding="SAME"), (2,), padding="SAME")[..., 0],
    "indexed": lambda x: jnp.roll(x.at[:, jnp.arange(2)].add(1), 1, 1) + jnp.tile(x[:, :1], (1, x.shape[1])),
    "special": lambda x: jax.scipy.special.gammaln(x) + jax.nn.gelu(x, False) + jnp.linalg.norm(x),
    "random": lambda x: x + jax.random.gamma(jax.random.key(0), 1.0) + jax.random.permutation(jax.random.key(0), x),
    "recomputed": jax.checkpoint(lambda x: checkpoint_name(jax.nn.softplus(x), "kept")),
    "logged": logged,
}


class Experts(nnx.Module):
    def __init__(self, hidden):
        self.stack = nnx.Param(jnp.ones((EXPERTS, WIDTH, hidden)))

    def __call__(self, x):
        return jax.lax.ragged_dot(x, self.stack[...], jnp.bincount(x[:, :EXPERTS].argmax(1), length=EXPERTS))


@pytest.fixture(autouse=True)
def models(monkeypatch):
    monkeypatch.setattr(MODELS, "own", {})

    @actbench.model
    def routed(act, in_shape, out_dim, rngs, hidden=16):
        return nnx.Sequential(act.dense(in_shape[0], WIDTH), Experts(hidden), act.linear(hidden, out_dim))

    @actbench.model
    def holding(act, in_shape, out_dim, rngs, part="fft", width=WIDTH):
        return nnx.Sequential(act.dense(in_shape[0], width), (UNCOUNTED | CHEAP)[part], act.linear(width, out_dim))


@pytest.mark.parametrize("hidden", [16, 512])
def test_each_row_of_a_ragged_product_meets_one_expert(hidden):
    counts = count(Network(model_config(f"routed(hidden={hidden})", in_shape=(6,), out_dim=3)), 5)
    assert counts.flops == 2 * 5 * (2 * 6 * WIDTH + 3 * (WIDTH * hidden + hidden * 3)) == counts.float32_flops


@pytest.mark.parametrize("name", UNCOUNTED)
def test_a_costly_operation_is_named_where_flops_are_matched(small, name):
    with pytest.raises(InputError, match=f"FLOPs of its .*{name}.* cannot be counted"):
        small.plan(*ONE_ARM, f"models=holding(part={name})", "budget.match=flops")


@pytest.mark.parametrize("name", CHEAP)
def test_cheap_operations_leave_the_count_whole(name):
    counts = count(Network(model_config(f"holding(part={name})", in_shape=(6,), out_dim=3)), 5)
    assert (counts.uncounted, counts.flops) == ((), 2 * 5 * (2 * 6 * WIDTH + 3 * WIDTH * 3))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", SMALL)
def test_every_family_can_be_counted(family, dtype):
    config = small_model_config(family, "norm=batch, dropout=0.1", "selu", dtype=dtype)
    assert count(Network(config), 4).uncounted == ()


@pytest.mark.slow
def test_the_ways_on_work_and_show_no_flops(small):
    study = (*ONE_ARM, "activations=relu,swiglu", "models=holding(width=48)", "seeds=5", "train.steps=10")
    ladder = 'ladder={"S": {"models.width": 24}, "L": {"models.width": 48}}'
    for override, way in (("budget.adjust=steps", "budget.adjust='width'"), (ladder, "list the sizes in `models`")):
        with pytest.raises(InputError, match=f"its fft cannot be counted.*{way}"):
            small.plan(*study, override)
    for way in ("budget.match=time", "models=holding(width=24),holding(width=48)"):
        assert {arm.flops for arm in small.plan(*study, way).manifest.arms} == {None}
    results = small.run(*study, "activations=relu")
    assert [arm["flops"] for arm in json.loads(results.report("json"))["arms"]] == [None]
    assert all(words in " ".join(results.report("md").split()) for words in ("| n/a |", "its fft cannot be counted"))
    assert api.plan(small.config, small.out, (*study, "activations=relu"))[1].runs == 0
