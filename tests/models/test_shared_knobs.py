"""Knobs that all sites learn together. Their gradient is the sum of those that the sites would get apart."""

import jax
import numpy as np
import pytest

from actbench.errors import InputError
from actbench.models import Network
from actbench.resolve import resolve
from actbench.torch_export.modules import trained_sites
from tests.models.building import built, model_config, normal

pytestmark = pytest.mark.usefixtures("quick_compilation", "plugin")
EXPERTS = "llama(width=8, depth=1, heads=2, context=6, experts=3, active=2)"


@pytest.mark.slow
@pytest.mark.parametrize("model", ["scanned(width=8)", "compact(width=8)", EXPERTS])
def test_the_gradient_is_the_sum_over_sites(model):
    x = np.arange(12).reshape(2, 6) % 10 if model == EXPERTS else normal(4, 6)

    def gradients(text):
        network, weights, _ = built(model_config(model, text, (6,)))

        def loss(params):
            return (network.apply(weights._replace(params=params), x)[0] ** 2).sum()

        found = network.named(weights._replace(params=jax.device_get(jax.jit(jax.grad(loss))(weights.params))))
        return {path: found[leaf.path] for path, leaf in network.knob_paths.items()}, trained_sites(network, weights)

    (apart, sites), (shared, shared_sites) = gradients("prelu"), gradients("prelu(shared=True)")
    assert list(shared) == ["shared/alpha"]
    assert shared["shared/alpha"] == pytest.approx(sum(each.sum() for each in apart.values()), rel=1e-4)
    assert {name: site.learned["alpha"] for name, site in shared_sites.items()} == dict.fromkeys(sites, 0.25)


def test_only_sites_of_one_kind_and_function_share():
    arm = "sites(hidden=layers(prelu(shared=True), dyt(shared=True), prelu(shared=True)), norm=dyt(shared=True))"
    network = Network(model_config("mlp(width=8, depth=3, norm=layer)", arm))
    assert set(network.knob_paths) == {"shared/alpha", "shared_2/alpha", "shared_norm/alpha"}


def test_sharing_is_part_of_a_run_id_and_needs_one_learned_number():
    assert resolve("rational(shared=False)").identity == resolve("rational").identity
    assert resolve("rational(shared=True)").identity != resolve("rational").identity
    assert resolve('gated(formula("z * tanh(a * z)", a=1, learn=True), shared=True)').shared
    for text, message in (
        ("elu(shared=True)", "needs learn=True"),
        ("prelu(shared=True, per_channel=True)", "channels"),
    ):
        with pytest.raises(InputError, match=message):
            resolve(text)
