"""Max-pooling and the dense head of `cnn`, against XLA's own pooling of the same layers."""

import jax
import numpy as np
import pytest
from flax import linen

from actbench.errors import InputError
from actbench.models import Network
from actbench.models.kernels import Kernels
from actbench.models.pooling import max_pool
from tests.models.building import built, model_config, normal

pytestmark = pytest.mark.usefixtures("quick_compilation")


def xlas(x, window):
    return linen.max_pool(x, *[(window,) * (x.ndim - 2)] * 2)


@pytest.mark.parametrize(("shape", "window"), [((2, 7, 6, 3), 2), ((2, 11, 2), 3)])
def test_values_and_gradients_are_xlas_also_at_ties(shape, window):
    def both(pool, x):
        y, backward = jax.vjp(lambda x: pool(x, window), x)
        return y, backward(normal(*y.shape, seed=1))

    ours, theirs = (jax.jit(both, static_argnums=0)(pool, normal(*shape).round()) for pool in (max_pool, xlas))
    jax.tree.map(np.testing.assert_array_equal, ours, theirs)


def test_nan_is_not_pooled_away():
    assert np.isnan(jax.jit(max_pool, static_argnums=1)(np.float32([1, np.nan, np.nan, 1]).reshape(1, 4, 1), 2)).all()


@pytest.mark.slow
@pytest.mark.parametrize("activation", ["rational", "gated(swish(learn=True, per_channel=True))"])
def test_a_network_pools_the_outputs_of_its_activation(activation):
    """Neither of these is monotonic, so pooling their inputs would give other numbers."""
    config = model_config("cnn(width=3, depth=1, pool=max, head=5)", activation, (7, 6, 2))
    network, (_, weights, _), x = Network(config, Kernels(stores=True)), built(config), normal(4, 7, 6, 2)

    def plain(weights):
        module = network.module(weights)
        return module.head(module.hidden[1](xlas(module.hidden[0](x), 2).reshape(4, -1)))

    def with_gradient(model):
        return jax.jit(jax.value_and_grad(lambda params: (model(weights._replace(params=params)) ** 2).sum()))

    ours, theirs = (with_gradient(each)(weights.params) for each in (lambda w: network.apply(w, x)[0], plain))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-4), ours, theirs)


def test_lenet_has_its_published_size_and_a_pooling_that_does_not_fit_is_refused():
    lenet = "cnn(width=(6, 16), kernel=5, padding=0, pool=max, head=(120, 84))"
    assert Network(model_config(lenet, in_shape=(32, 32, 3))).size == 456 + 2416 + 48_120 + 10_164 + 850
    with pytest.raises(InputError, match="layer 2's kernel of 5, with its pooling of 2, does not fit"):
        Network(model_config(lenet, in_shape=(14, 14, 3)))


def test_xavier_takes_gains_and_a_bias():
    def drawn(init):
        return built(model_config("cnn(width=4, depth=1)", in_shape=(6, 6, 2), init=init))[2]

    plain, given = drawn("xavier"), drawn("xavier(conv_gain=2, dense_gain=0.5, bias=0.25)")
    np.testing.assert_allclose(given["hidden/0/gate/kernel"], 2 * plain["hidden/0/gate/kernel"], rtol=1e-6)
    np.testing.assert_allclose(given["head/kernel"], plain["head/kernel"] / 2, rtol=1e-6)
    assert {*given["head/bias"], *given["hidden/0/gate/bias"], *plain["head/bias"]} == {0.25, 0}
    assert model_config("mlp", init="xavier(conv_gain=1)").init == "xavier"
    for wrong in ("xavier(2)", "xavier(gain=2)", "xavier(conv_gain=-1)", "xavier(bias=none)"):
        with pytest.raises(InputError, match=r"init|xavier"):
            model_config("mlp", init=wrong)
