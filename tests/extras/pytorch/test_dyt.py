"""DyT and Derf at a model's norm site, beside their formulas in PyTorch."""

import jax
import numpy as np
import pytest
import torch

import actbench
from actbench.models import Network
from actbench.torch_export.modules import built as run_source
from actbench.torch_export.modules import trained_sites
from actbench.torch_export.printing import module_source
from tests.models.building import built, model_config, normal

pytestmark = pytest.mark.usefixtures("quick_compilation")
MODEL = "resmlp(width=8, depth=1)"


class Dynamic(torch.nn.Module):
    def __init__(self, function, has_shift):
        super().__init__()
        self.function = function
        self.alpha = torch.nn.Parameter(torch.tensor(0.5))
        self.shift = torch.nn.Parameter(torch.tensor(0.0)) if has_shift else 0
        self.weight, self.bias = torch.nn.Parameter(torch.ones(8)), torch.nn.Parameter(torch.zeros(8))

    def forward(self, x):
        return self.weight * self.function(self.alpha * x + self.shift) + self.bias


def path(name):
    return "trunk/norm/" + {"weight": "scale", "bias": "bias"}.get(name, f"site/knobs/{name}")


@pytest.mark.parametrize(("name", "function"), [("dyt", torch.tanh), ("derf", torch.erf)])
def test_the_start_the_values_the_gradients_and_the_export_agree_with_the_formula(name, function):
    network, _, named = built(model_config(MODEL, f"sites(relu, norm={name})"))
    theirs = Dynamic(function, name == "derf").double()
    assert {each for each in named if each.startswith("trunk/norm/")} == set(map(path, theirs.state_dict()))
    for seed, (key, parameter) in enumerate(theirs.state_dict().items()):
        np.testing.assert_array_equal(named[path(key)], parameter)
        named[path(key)] = np.asarray(normal(*parameter.shape, seed=seed))
        parameter.copy_(torch.tensor(named[path(key)]))
    weights, x, upstream = network.from_named(named), 4 * normal(5, 3, 8, seed=7), normal(5, 3, 8, seed=8)

    @jax.jit
    def ours(params, x):
        y, back = jax.vjp(lambda params, x: network.module(weights._replace(params=params)).trunk.norm(x), params, x)
        return y, *back(upstream)

    y, of_params, of_x = ours(weights.params, x)
    inputs = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    (expected := theirs(inputs)).backward(torch.tensor(upstream, dtype=torch.float64))
    gradients = network.named(weights._replace(params=of_params))
    pairs = [(gradients[path(key)], parameter.grad) for key, parameter in theirs.named_parameters()]
    for found, wanted in [(y, expected.detach()), (of_x, inputs.grad), *pairs]:
        np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-6)

    site = trained_sites(network, weights)["trunk/norm"]
    exported = run_source(module_source(site.activation, site.channels, site.learned))
    np.testing.assert_allclose(exported(torch.tensor(x)).detach(), expected.detach(), rtol=1e-5, atol=1e-6)


def test_an_import_from_pytorch_may_stand_at_any_site():
    arm = 'sites(hidden=layers(torch("torch.nn:Mish"), gelu), norm=torch("torch.nn:Tanh"))'
    same = "sites(hidden=layers(mish, gelu), norm=tanh)"
    (imported, weights, _), x = built(model_config("resmlp(width=8, depth=2)", arm)), normal(3, 40)
    native = Network(model_config("resmlp(width=8, depth=2)", same))
    np.testing.assert_allclose(*(jax.jit(each.apply)(weights, x)[0] for each in (imported, native)), atol=1e-5)
    assert len(actbench.inspect(arm, figure=False).rows) == 3
