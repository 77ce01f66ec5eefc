"""The forms that layers and the loss take on an accelerator give the plain results. The CPU stands in for one."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from scipy import special

import actbench
from actbench.models import MODELS, Network, kernels
from actbench.models.kernels import Kernels
from actbench.models.layers import Norm
from actbench.models.rewriting import Rewrite
from actbench.target import Target
from actbench.tasks.cross_entropy import cross_entropy
from actbench.training.compiling import Backend
from actbench.training.program import Program
from tests.models.building import built, model_config, normal
from tests.models.test_large_runs import LLAMA, first_job
from tests.small import ONE_ARM
from tests.training.targets import on


@pytest.mark.parametrize(("dtype", "smoothing"), [("float32", None), ("bfloat16", 0.25)])
def test_the_cross_entropy_and_its_derivatives_are_scipys(dtype, smoothing):
    logits = 3 * normal(4, 50) + np.array([[0], [200], [-200], [0]], np.float32)
    if smoothing is None:
        logits[3, :40] = -np.inf
    logits, y, direction = logits.astype(dtype), np.array([0, 7, 49, 45]), normal(4, 50, seed=1).astype(dtype)

    @jax.jit
    def derivatives(logits):
        gradient = jax.grad(lambda logits: cross_entropy(logits, y, smoothing).sum())
        return cross_entropy(logits, y, smoothing), *jax.jvp(gradient, (logits,), (direction,))

    logs, change = special.log_softmax(logits.astype(np.float64), axis=-1), direction.astype(np.float64)
    shares, wanted = np.exp(logs), (1 - (smoothing or 0)) * np.eye(50)[y] + (smoothing or 0) / 50
    losses, gradient, curvature = (np.asarray(each, np.float64) for each in derivatives(logits))
    tolerance = 3e-5 if dtype == "float32" else 4e-3
    np.testing.assert_allclose(losses, -(wanted * np.where(wanted > 0, logs, 0)).sum(-1), rtol=1e-5)
    np.testing.assert_allclose(gradient, shares - wanted, atol=tolerance)
    np.testing.assert_allclose(curvature, shares * (change - (shares * change).sum(-1)[:, None]), atol=tolerance)


def test_a_logit_that_is_not_finite_shows_in_the_loss():
    logits = np.array([[0, np.nan, 1], [0, np.inf, 1], [-np.inf, 0, 1]], np.float32)
    assert not np.isfinite(jax.jit(cross_entropy)(logits, np.zeros(3, int))).any()


@pytest.mark.parametrize("kind", ["layer", "rms"])
def test_a_bfloat16_norms_gradient_is_the_textbook_one(kind):
    """One row is constant, and one has a mean of 30 standard deviations."""
    x = (normal(3, 64) * np.array([[1], [0], [1]]) + np.array([[0], [2], [30]])).astype("bfloat16")
    scale, upstream = 1 + normal(64, seed=1) / 4, normal(3, 64, seed=2).astype("bfloat16")

    @jax.jit
    def gradients(x, scale):
        def normalised(x, scale):
            norm = Norm(kind, 64, bias=False)
            norm.scale[...] = scale
            return norm(x)

        with kernels.using(Kernels(recompute=True, fewest_passes=True)):
            return jax.vjp(normalised, x, scale)[1](upstream)

    def centred(rows):
        return rows - rows.mean(-1, keepdims=True) if kind == "layer" else rows

    rows, change = centred(x.astype(np.float64)), upstream.astype(np.float64)
    gain = (np.square(rows).mean(-1, keepdims=True) + 1e-5) ** -0.5
    y = rows * gain
    of_x = gain * (centred(change * scale) - y * (y * change * scale).mean(-1, keepdims=True))
    for found, expected in zip(gradients(x, scale), (of_x, (y * change).sum(0)), strict=True):
        errors = np.linalg.norm(np.asarray(found, np.float64) - expected, axis=-1)
        assert (errors < 4e-3 * np.linalg.norm(expected, axis=-1)).all()


def _rounded_product(*factors, **options):
    return jax.lax.dot_general(*(jax.lax.reduce_precision(factor, 8, 7) for factor in factors), **options)


AS_ON_A_TPU = Rewrite(
    lambda each: each.primitive.name == "dot_general" and not each.params["precision"], _rounded_product
)


@pytest.mark.parametrize(("model", "dtype"), [("linear", "float32"), ("linear", "bfloat16"), ("own", "float32")])
def test_a_tpu_keeps_a_pictures_columns_apart(small, monkeypatch, model, dtype):
    monkeypatch.setattr(MODELS, "own", {})

    @actbench.model
    def own(act, in_shape, out_dim, rngs):
        return nnx.Linear(in_shape[0], out_dim, rngs=rngs)

    config = model_config(model, in_shape=(2,), out_dim=1, dtype=dtype)
    x, weights = np.stack([np.linspace(-1, 1, 2048, dtype=np.float32), np.zeros(2048, np.float32)], 1), built(config)[1]

    def columns(choice):
        network = Network(config, choice, float32_inputs=True)
        return len(np.unique(jax.jit(lambda x: AS_ON_A_TPU.call(network.apply, weights, x)[0])(x)))

    assert columns(Backend(Target("tpu", "TPU", 2**34)).kernels(first_job(small)[0])) == 2048
    assert columns(Kernels()) < 1100


@pytest.mark.parametrize("model", [f"{LLAMA})", "transformer(width=16, depth=1, heads=2, context=7, tied=False)"])
@pytest.mark.slow
def test_a_gpus_step_is_the_plain_one(small, text, model):
    """With SGD, a step's change is the gradient. The transformer has biases, which training makes differ from 0."""
    overrides = (f"models={model}", "train.label_smoothing=0.1", "train.optimizer=sgd", "train.learning_rate=0.3")
    workload, job = first_job(small, *text, *overrides)
    states = []
    for program in (Program(workload), Program(on(workload, platform="gpu"))):
        batches = program.padded(np.arange(30).reshape(1, 3, 10))
        states.append(jax.tree.leaves(jax.device_get(program.chunk(program.init([job]), batches, 0, 3)[0])))
    assert program.network.kernels.fewest_passes
    for expected, found in zip(*states, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.slow
def test_muon_on_several_devices_trains_as_on_one(small, text):
    model = "models=llama(width=16, depth=3, heads=4, kv_heads=2, hidden=24, context=7, init=mup, base_width=8)"
    overrides = (*ONE_ARM, *text, model, "train.optimizer=muon", "train.batch_size=8", "train.weight_decay=0.1")
    forced = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    command = [sys.executable, "-m", "tests.models.on_devices", small.config, *overrides]
    process = subprocess.run(command, env=forced, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
