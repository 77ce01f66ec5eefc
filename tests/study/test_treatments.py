"""The ways in which training adapts to batch normalisation, to coordinates, and to gains with several axes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

from actbench.models import Network
from actbench.training.program import Program
from tests.small import ONE_ARM

pytestmark = pytest.mark.usefixtures("quick_compilation")

PLUGIN = """import jax, jax.numpy as jnp
from flax import linen, nnx
import actbench

@actbench.model
def in_linen(act, in_shape, out_dim, rngs, width=16, momentum=0.99):
    class Net(linen.Module):
        @linen.compact
        def __call__(self, x, train):
            x = x.reshape(len(x), -1)
            for _ in range(3):
                x = linen.BatchNorm(use_running_average=not train, momentum=momentum)(linen.Dense(width)(x))
                x = act(width)(x)
            return linen.Dense(out_dim)(x)
    return Net()

@actbench.model
def in_nnx(act, in_shape, out_dim, rngs, width=16, momentum=0.99):
    norm = nnx.BatchNorm(width, momentum=momentum, rngs=rngs)
    return nnx.Sequential(nnx.Linear(in_shape[0], width, rngs=rngs), norm, act(width), act.linear(width, out_dim))

class Stacked(nnx.Module):
    def __init__(self, act, out_dim, width):
        self.first, self.head = act.dense(6, width), act.linear(width, out_dim)
        self.gamma, self.beta = nnx.Param(jnp.ones((2, width))), nnx.Param(jnp.ones((2, width)))
        self.shift, self.w = nnx.Param(jnp.ones((1, width))), nnx.Param(jnp.ones((2, width, width)))
        self.positions = nnx.Param(jnp.ones((4, width // 4)))

    def __call__(self, x):
        def layer(h, arrays):
            gamma, beta, w = arrays
            return (gamma * h + beta) @ w, None
        h = self.first(x)
        deep, _ = jax.lax.scan(layer, h + self.shift[...], (self.gamma[...], self.beta[...], self.w[...]))
        deep = (deep.reshape(len(x), 4, -1) + self.positions[...]).reshape(h.shape)
        return self.head(h + 0 * deep)  # Only decay can move these arrays.

@actbench.model
def stacked(act, in_shape, out_dim, rngs, width=8):
    return Stacked(act, out_dim, width)

class Noisy(nnx.Module):
    def __init__(self, rngs, always):
        self.dropout, self.always = nnx.Dropout(0.5, rngs=rngs), always

    def __call__(self, x):
        return self.dropout(x, deterministic=False if self.always else None)

@actbench.model
def noisy(act, in_shape, out_dim, rngs, width=8, always=True):
    return nnx.Sequential(act.dense(6, width), Noisy(rngs, always), act.linear(width, out_dim))
"""


@pytest.fixture
def own(small):
    (small.root / "plugin.py").write_text(PLUGIN)
    return small


def one_run(own, *overrides, out=None):
    results = own.run(*ONE_ARM, "plugins=plugin.py", "seeds=5", *overrides, test=True, out=out)
    (record,) = results.study.runs.values()
    return results, record


@pytest.mark.parametrize("family", ["in_linen", "in_nnx"])
@pytest.mark.slow
def test_the_momentum_of_batch_normalisation_changes_no_score(own, family):
    recipe = ("activations=sigmoid", "train.schedule=constant", "train.learning_rate=0.1")
    (slow, ours), (quick, theirs) = (
        one_run(own, *recipe, f"models={family}(momentum={momentum})", out=str(momentum)) for momentum in (0.99, 0.5)
    )
    assert (ours.status, ours.selected_step) == ("done", theirs.selected_step)
    assert ours.curves.val["loss"] == pytest.approx(theirs.curves.val["loss"], rel=1e-3)
    assert list(slow.runs.test_loss) == pytest.approx(list(quick.runs.test_loss), rel=1e-3)


def test_the_kept_statistics_are_those_of_the_kept_weights(own):
    results, record = one_run(own, "models=in_nnx", "train.batch_size=96", "data.scale=false")
    linear, norm, *_ = results.model(record.id).layers
    hidden = np.load(own.root / "data.npz")["x_train"] @ np.asarray(linear.kernel[...]) + np.asarray(linear.bias[...])
    np.testing.assert_allclose(norm.mean[...], hidden.mean(0), atol=1e-4)
    np.testing.assert_allclose(norm.var[...], hidden.var(0), rtol=1e-3)


def test_a_linen_model_that_learns_has_not_diverged(own):
    recipe = ("data.source=digits", "train.batch_size=100", "train.schedule=constant", "train.learning_rate=0.1")
    _, record = one_run(own, "models=in_linen(width=100)", *recipe)
    assert record.status == "done"
    assert record.val.metrics["accuracy"] > 0.8


def test_weight_decay_spares_gains_and_biases_whatever_their_names_and_shapes(own):
    recipe = ("train.weight_decay=0.25", "train.schedule=constant", "train.select=last")
    results, record = one_run(own, "models=stacked", *recipe)
    model = results.model(record.id)
    for name, expected in {"gamma": 1, "beta": 1, "shift": 1, "w": 0.9975**40, "positions": 0.9975**40}.items():
        np.testing.assert_allclose(getattr(model, name)[...], expected, rtol=1e-5, err_msg=name)


@pytest.mark.parametrize("always", [True, False])
def test_dropout_that_stays_on_draws_a_warning(own, always):
    warnings = own.plan(*ONE_ARM, "plugins=plugin.py", f"models=noisy(always={always})").manifest.warnings
    assert any("dropout that is left on" in warning for warning in warnings) == always


@pytest.mark.parametrize("source", ["wide.png", "line.npz"])
def test_coordinates_stay_apart_in_bfloat16(small, source):
    Image.fromarray(np.random.default_rng(0).integers(256, size=(2, 1024), dtype=np.uint8)).save(
        small.root / "wide.png"
    )
    line = np.linspace(-1, 1, 1024, dtype=np.float32)[:, None]
    np.savez(small.root / "line.npz", x=line, y=np.sin(40 * line))
    (arm,) = small.plan(
        *ONE_ARM, f"data.source={source}", "activations=sine", "train.dtype=bfloat16", "models=mlp(width=64)"
    ).arms
    workload, job = arm.job(arm.record.swap, 0)
    program, x = Program(workload), workload.data.train.x
    weights = jax.tree.map(lambda array: array[0], program.init([job]).weights)
    order = np.lexsort(x.T[::-1])
    merged = np.all(np.diff(x[order].astype(jnp.bfloat16).astype(float), axis=0) == 0, axis=1)
    exact = np.asarray(program.network.module(weights)(jnp.asarray(x[order])))
    now, before = (
        np.asarray(jax.jit(net.apply)(weights, x[order])[0])
        for net in (program.network, Network(workload.model_config))
    )
    assert merged.sum() > 50
    assert not np.diff(before[:, 0])[merged].any()
    assert np.mean(np.diff(now[:, 0])[merged] != 0) > 0.3  # The outputs are bfloat16 too, so some stay equal.
    assert np.abs(now - exact).mean() < np.abs(before - exact).mean()
