"""Exported activations beside the JAX functions that a study trains, in value and in every gradient."""

import copy
import dataclasses
import inspect
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from typer.testing import CliRunner

import actbench
from actbench.activations import ACTIVATIONS
from actbench.cli.app import app
from actbench.models.layers import Site
from actbench.plugins import load_plugins
from actbench.resolve import resolve
from actbench.torch_export.printing import attribute_names
from tests.small import SmallStudy

pytestmark = pytest.mark.usefixtures("quick_compilation")
PLUGIN = Path(__file__).parents[2] / "torch_export" / "plugin.py"
CORNERS = np.array([0, 1e-20, 1e-6, 1e-3, 0.5, 1, 2, 3, 6, 7, 20, 21, 88, 89, 100], np.float32)
BESIDE = [np.nextafter(CORNERS[1:], np.float32(side)) for side in (0, 200)]
SIZES = np.concatenate([CORNERS, *BESIDE, np.linspace(0, 8, 157), np.linspace(0, 100, 200)])
POINTS = np.concatenate([SIZES, -SIZES]).astype(np.float32)
TELU = 'formula("z * tanh(exp(z))")'

BUILT_INS = [
    *ACTIVATIONS.builtin,
    *(
        f"{name}(learn=True, per_channel=True)"
        for name, definition in ACTIVATIONS.builtin.items()
        if definition.knobs and not definition.alias_of
    ),
    *("elu(alpha=0.3)", "softplus(beta=4)", "snake(alpha=0, learn=True)", "smooth_leaky(tau=0.01)", "gated(xielu)"),
]
FORMULAS = [
    TELU,
    'formula("z / (1 + exp(-beta * z)) + a * max(z, 0)^2", beta=1.5, a=0.1, learn=True, per_channel=True)',
    'formula("log(1 + exp(z)) - log(cosh(z)) + sech(z) + asinh(z) + z * Phi(2 * z) + cbrt(1 + z^2)")',
    'formula("z if z > 0 else a * (exp(z) - 1)", a=1, learn=True, per_channel=True, ranges={"a": (0, 3)})',
    'formula("sqrt(z) if z > 1 else abs(z) + clip(z, -3, -1) + floor(z)")',
    'formula("sqrt(max(z, 0)) * step(z - 1) + abs(z)^p", p=1.5, learn=True, per_channel=True)',
    'formula("max(z - 1, 0) + min(z, 0) + max(1 - z, 0) + logaddexp(z, 2)")',
    'formula("sin(z) if z > 1 and z < 3 else 0")',
    'formula("max(g, u) * tanh(a * u)", a=0.5, learn=True)',
    'gated(formula("z * erf(softplus(z))"))',
    'formula("integral(exp(-z^4))")',
    'formula("integral(sigmoid(a * z)^1.5)", a=1, learn=True)',
]
OWN = [
    *("corners(learn=True, per_channel=True)", "library", "rounded", "surrogate(learn=True)", "relu_in_name_only"),
    *("rooted", "tabled", "rational(learn=True)", "normed", "paired", "crossed(learn=True)", "awkward(learn=True)"),
]


@pytest.fixture(autouse=True)
def plugin():
    load_plugins([PLUGIN])
    yield
    load_plugins([])


def inputs_for(activation):
    """Return each input, and the gradient of the output. One row gives each point a channel, and so its own knobs."""
    rng = np.random.default_rng(0)
    z = POINTS[None, None]
    if activation.definition.kind == "vector" or not activation.per_channel:
        z = np.stack([POINTS, rng.permutation(POINTS), np.sort(POINTS)]).reshape(3, -1, 8)
    others = [np.where(rng.random(z.shape) < 0.2, z, rng.choice(POINTS, z.shape))] * activation.gated
    return [z, *others], rng.uniform(0.5, 1, z.shape).astype(np.float32)


def in_jax(site, inputs, grad):
    """Return the value, and then the gradients of the inputs and of the numbers that the optimiser moves."""
    graph, learned, fixed = nnx.split(site, nnx.Param, ...)

    @jax.jit
    def run(learned, inputs):
        value, pull_back = jax.vjp(lambda own, xs: nnx.merge(graph, own, fixed, copy=True)(*xs), learned, inputs)
        of_knobs, of_inputs = pull_back(jnp.asarray(grad, value.dtype))
        return [value, *of_inputs, *(of_knobs["knobs"][name][...] for name in site.activation.learned)]

    return [np.asarray(array, np.float64) for array in run(learned, inputs)]


def in_torch(module, inputs, grad, dtype=torch.float32):
    inputs = [torch.tensor(x).to(dtype).requires_grad_() for x in inputs]
    value = module(*inputs)
    assert (value.dtype, value.shape) == (dtype, inputs[0].shape)
    gradients = torch.autograd.grad(value, [*inputs, *module.parameters()], torch.tensor(grad).to(dtype))
    return [tensor.detach().double().numpy() for tensor in (value, *gradients)]


def assert_agree(found, expected, inputs, tolerance=1e-5):
    """Errors are relative, or else at most what rounding the inputs would cause. A sum has the errors of its terms."""
    size = 1 + sum(map(np.abs, inputs))
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.shape == theirs.shape
        room = size.reshape(ours.shape) if ours.size == size.size else size.sum() / max(1, ours.size)
        is_close = np.abs(ours - theirs) <= tolerance * (np.abs(theirs) + room / 10)
        wrong = np.isfinite(theirs) & ~is_close
        place = inputs[0].reshape(ours.shape)[wrong][:5] if ours.size == size.size else None
        assert not wrong.any(), f"at {place}: {ours[wrong][:5]} in PyTorch, {theirs[wrong][:5]} in JAX"
        assert not (np.isnan(ours) & ~np.isnan(theirs)).any()


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("text", [*BUILT_INS, *FORMULAS, *OWN])
def test_a_module_agrees_with_jax_and_compiles_whole(text):
    activation = resolve(text)
    inputs, grad = inputs_for(activation)
    channels = inputs[0].shape[-1]
    module = actbench.to_torch(text, channels)
    expected = in_jax(Site(activation, activation.knobs, channels), inputs, grad)
    assert_agree(in_torch(module, inputs, grad), expected, inputs)

    # In bfloat16 it must give the float32 results at the same inputs, rounded. A gated unit rounds twice.
    torch.compiler.reset()
    halved = [torch.tensor(x).bfloat16().float().numpy() for x in (*inputs, grad)]
    compiled = torch.compile(module, fullgraph=True, backend="eager")
    found = in_torch(compiled, halved[:-1], halved[-1], torch.bfloat16)
    assert_agree(found, in_torch(module, halved[:-1], halved[-1]), inputs, 2**-6)


def test_inductor_gives_the_same_results():
    class Several(torch.nn.ModuleList):
        def forward(self, z):
            return sum(module(z) for module in self)

    module = Several(map(actbench.to_torch, ["xielu", TELU]))
    inputs, grad = inputs_for(resolve("xielu"))
    torch.compiler.reset()
    found = in_torch(torch.compile(module, fullgraph=True), inputs, grad)
    assert np.isfinite(found[1]).all()
    assert_agree(found, in_torch(module, inputs, grad), inputs)


def test_telu_has_the_gradient_that_its_plain_form_lacks():
    z = torch.tensor([100.0], requires_grad=True)
    assert torch.autograd.grad(z * torch.tanh(torch.exp(z)), z)[0].isnan()
    assert torch.autograd.grad(actbench.to_torch(TELU)(z), z)[0] == 1


@pytest.mark.parametrize("text", [TELU, "xielu", 'formula("integral(exp(-z^4))")'])
def test_a_module_takes_any_shape_and_has_second_derivatives(text):
    module = copy.deepcopy(actbench.to_torch(text)).double()
    z = torch.linspace(-2, 2, 24, dtype=torch.float64, requires_grad=True)
    for shape in [(24,), (2, 3, 2, 2)]:
        torch.testing.assert_close(module(z.reshape(shape)).flatten(), torch.stack([module(x) for x in z]))
    assert torch.autograd.gradgradcheck(module, z[::5].detach().requires_grad_())
    assert "def forward" in inspect.getsource(type(module))


class Mixed(torch.nn.Module):
    """It has a scalar parameter and one for each channel, a corner, and a straight-through rounding."""

    def __init__(self, channels):
        super().__init__()
        self.gain, self.leak = torch.nn.Parameter(torch.tensor(1.5)), torch.nn.Parameter(torch.full((channels,), 0.2))

    def forward(self, z):
        rounded = z + (z.round() - z).detach()
        return self.gain * torch.nn.functional.silu(z) + self.leak * rounded.clamp(max=0)


@pytest.mark.parametrize("original", [Mixed(8), torch.nn.Softmin(-1), torch.nn.Hardtanh(), torch.nn.GELU()], ids=str)
def test_an_import_goes_out_again_as_its_original(original):
    module = actbench.to_torch(actbench.from_torch(original, name="imported"), channels=8)
    inputs, grad = inputs_for(resolve("relu"))
    assert_agree(in_torch(module, inputs, grad), in_torch(original, inputs, grad), inputs)


def test_code_for_one_number_of_channels_refuses_another():
    with pytest.raises(ValueError, match="for 8 channels"):
        actbench.to_torch("paired", 8)(torch.ones(2, 16))


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    small = SmallStudy(tmp_path_factory.mktemp("study"))
    small.config.write_text(
        small.config.read_text().replace(
            "    return c",
            f"    c.plugins = [{str(PLUGIN)!r}]\n"
            "    c.models = ['mlp(width=8, depth=2)', 'stacked', 'in_linen']\n"
            "    c.activations = ['xielu(per_channel=True)']\n"
            "    c.tune.learning_rates = []\n"
            "    c.budget.match = 'none'\n"
            "    c.train.learning_rate = 0.03\n"
            "    return c",
        )
    )
    small.run()
    return small


def run_of(results, model, seed=5):
    runs = results.runs
    return runs[runs.model.str.startswith(model) & (runs.seed == seed)].id.iloc[0]


def test_a_run_gives_each_site_which_goes_on_learning_as_it_did(study):
    results = actbench.load(study.out)
    model, modules = results.model(run_of(results, "mlp")), results.to_torch(run_of(results, "mlp"))
    assert list(modules) == ["hidden/0", "hidden/1"]
    inputs, grad = inputs_for(dataclasses.replace(resolve("xielu"), per_channel=False))
    for layer, module in zip(model.hidden, modules.values(), strict=True):
        assert len(module.raw_p.unique()) == 8
        assert_agree(in_torch(module, inputs, grad), in_jax(layer.site, inputs, grad), inputs)


def test_the_sites_of_a_stack_and_of_a_linen_model_are_told_apart(study):
    results = actbench.load(study.out)
    stack = results.model(run_of(results, "stacked")).layers.site.knobs["n"][...]
    modules = results.to_torch(run_of(results, "stacked"))
    assert list(modules) == ["layers[0]", "layers[1]"]
    np.testing.assert_array_equal([module.raw_n.tolist() for module in modules.values()], stack)
    params = results.model(run_of(results, "in_linen")).variables["params"]
    modules = results.to_torch(run_of(results, "in_linen"))
    assert set(modules) == {"wide", "narrow"}
    for name, module in modules.items():
        np.testing.assert_array_equal(module.raw_n.tolist(), params[name]["site.knobs.n"])


def test_the_printed_file_has_the_chosen_sites_parameters(study, tmp_path):
    results = actbench.load(study.out)
    run, file = run_of(results, "mlp", 6), tmp_path / "mine.py"
    arguments = ["xielu(per_channel=True)", "--from", study.out, "--run", run, "--site", "hidden/1", "--out", file]
    assert CliRunner().invoke(app, ["to-torch", *map(str, arguments)]).exit_code == 0
    printed = runpy.run_path(str(file))["Activation"]().state_dict()
    assert list(printed) == list(attribute_names(resolve("xielu")).values())
    torch.testing.assert_close(printed, results.to_torch(run)["hidden/1"].state_dict(), rtol=0, atol=0)
