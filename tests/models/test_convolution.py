"""Convolutions as patches."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import signal

from actbench.config import ExecutionSettings
from actbench.models import Network
from actbench.target import Target
from actbench.training import cpu
from actbench.training.program import backend_for
from tests.models.building import built, model_config, normal, outputs, small_model_config

LAST = ("NHWC", "HWIO", "NHWC")


def as_patches(function):
    return functools.partial(cpu.TO_PATCHES.call, function)


@pytest.mark.parametrize(
    ("lhs", "rhs", "strides", "padding", "options"),
    [
        ((2, 7, 6, 3), (3, 2, 3, 4), (2, 1), "SAME", {"dimension_numbers": LAST}),
        ((2, 8, 8, 1), (3, 3, 1, 4), (2, 2), "SAME", {"dimension_numbers": LAST}),
        ((2, 9, 12, 3), (4, 5, 3, 6), (1, 1), "VALID", {"dimension_numbers": LAST}),
        ((2, 2, 4, 6), (12, 2, 5, 5), (1, 1), "SAME", {}),
        ((2, 3, 11), (4, 3, 2), (4,), "VALID", {}),
        ((2, 3, 9), (4, 3, 3), (3,), [(2, -1)], {"rhs_dilation": (2,)}),
        ((2, 3, 4, 5), (2, 3, 3, 3), (1, 1), [(2, 1), (0, 2)], {"lhs_dilation": (2, 3)}),
        ((2, 5, 5, 6), (3, 3, 2, 9), (1, 2), "VALID", {"dimension_numbers": LAST, "feature_group_count": 3}),
        ((2, 5, 3, 4), (7, 7, 1, 4), (1, 1), "SAME", {"dimension_numbers": LAST, "feature_group_count": 4}),
        (
            (2, 3, 6, 5),
            (3, 1, 2, 3),
            (2, 3),
            [(1, 0), (3, -1)],
            {"lhs_dilation": (1, 2), "rhs_dilation": (2, 2), "feature_group_count": 3},
        ),
        ((2, 3, 9), (3, 1, 4), (2,), [(3, 0)], {"feature_group_count": 3}),
        ((3, 4, 2, 5, 3), (2, 2, 4, 3, 2), (1, 2, 1), "SAME", {"dimension_numbers": ("CHNWD", "HWOID", "DCWNH")}),
    ],
)
def test_values_and_gradients_are_xlas(lhs, rhs, strides, padding, options):
    def convolve(x, kernel):
        with jax.default_matmul_precision("highest"):
            return jax.lax.conv_general_dilated(x, kernel, strides, padding, **options)

    def both(function):
        y, backward = jax.vjp(function, normal(*lhs), normal(*rhs, seed=1))
        return y, backward(normal(*y.shape, seed=2))

    expected, found = jax.jit(lambda: (both(convolve), both(as_patches(convolve))))()
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), found, expected)


def test_convolutions_are_found_inside_loops_branches_and_calls():
    def nested(x, kernel):
        step = jax.checkpoint(jax.jit(lambda x: jnp.tanh(jax.lax.conv(x, kernel, (1,), "SAME", precision="highest"))))

        def body(x, index):
            return jax.lax.cond(index == 1, jnp.negative, step, x), None

        return jax.lax.scan(body, x, jnp.arange(3))[0].sum()

    arguments = normal(2, 3, 8), normal(3, 3, 3, seed=1)
    native, patches = (jax.jit(jax.grad(function, 1)) for function in (nested, as_patches(nested)))
    assert "convolution" in native.lower(*arguments).as_text()
    assert "convolution" not in patches.lower(*arguments).as_text()
    np.testing.assert_allclose(patches(*arguments), native(*arguments), atol=1e-3)


@pytest.mark.usefixtures("plugin")
@pytest.mark.parametrize("model", ["cnn", "convolutional", "linen_convolutional"])
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only the CPU's convolutions are rewritten")
def test_the_backend_chooses_the_method(model):
    network = Network(plan := model_config(model, in_shape=(7, 7, 2)))
    for patches in (True, False):
        forward = backend_for(Target.local(), ExecutionSettings(cpu_optimizations=patches)).forward(network.apply)
        traced = jax.make_jaxpr(forward)(network.abstract_weights(), plan.inputs(2))
        assert ("conv_general_dilated" in str(traced)) != patches


def test_a_cnn_agrees_with_scipy():
    network, weights, p = built(small_model_config("cnn", "padding=1", init="uniform"))
    y = x = normal(6, 6, 2)
    for layer in ("hidden/0/gate", "hidden/1/gate"):
        padded, kernels = np.pad(y, ((1, 1), (1, 1), (0, 0))), np.moveaxis(p[f"{layer}/kernel"], -1, 0)
        z = np.concatenate([signal.correlate(padded, kernel, "valid") for kernel in kernels], axis=-1)
        y = np.maximum(z[::2, ::2] + p[f"{layer}/bias"], 0)
    expected = y.ravel() @ p["head/kernel"] + p["head/bias"]
    np.testing.assert_allclose(outputs(network, weights, x[None])[0][0], expected, atol=1e-5)
