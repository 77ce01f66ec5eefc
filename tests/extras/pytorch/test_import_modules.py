"""Modules as researchers write them: what an import keeps of each, and what it refuses."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import actbench
from actbench.activations import ACTIVATIONS
from actbench.resolve import resolve
from actbench.translation import interpreter
from tests.extras.pytorch.agreement import WIDTH, assert_agrees, assert_close, rows

pytestmark = pytest.mark.usefixtures("quick_compilation")


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(ACTIVATIONS, "own", {})


def imported(original, **arguments):
    return resolve(actbench.from_torch(original, name="mine", **arguments))


class Holding(nn.Module):
    """A function of (module, x), with each given tensor as a parameter."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, nn.Parameter(value) if isinstance(value, torch.Tensor) else value)

    def forward(self, x):
        return self.function(self, x)


def with_backward(rule, forward=torch.sign):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, gradient):
            return rule(gradient.clone(), *ctx.saved_tensors)

    return Custom


def windowed(gradient, x):
    gradient[x.abs() > 1] = 0
    return gradient


def hooked(x):
    y = x.tanh()
    y.register_hook(lambda gradient: 3 * gradient)
    return y


def through_data(x):
    y = x * 1
    y.data = y.data.round()
    return y


def clamped_unseen(x):
    y = x * 1
    with torch.no_grad():
        y.clamp_(0, 1)
    return y


def with_parameter_hook():
    module = Holding(lambda m, x: m.a * x, a=torch.tensor(0.5))
    module.a.register_hook(lambda gradient: gradient / 10)
    return module


def with_module_hook():
    module = nn.Tanh()
    module.register_full_backward_hook(lambda module, before, after: (2 * before[0],))
    return module


def masked_logarithm(module, x):
    y, positive = torch.empty_like(x), x > 0
    if positive.any():
        y[positive] = module.a * torch.log(x[positive])
    y[~positive] = x[~positive]
    y[x < -1] *= 0.1
    return y


def nested_masks(x):
    y, positive = x.clone(), x > 0
    part = x[positive]
    changed = part.clone()
    changed[part > 1] = part[part > 1].log() + 1
    y[positive] = changed
    return y


def asserting(x):
    assert not torch.isnan(x).any()
    return x.tanh()


def interpolated(module, x):
    cell = (2 * x + 4).floor().clamp(0, 7).long()
    return module.knots[cell] + (2 * x + 4 - cell) * (module.knots[cell + 1] - module.knots[cell])


class Scaled(nn.Module):
    """A gain for each channel, a scalar that forward keeps positive, a frozen parameter and a buffer."""

    def __init__(self, channels):
        super().__init__()
        self.gain = nn.Parameter(torch.full((channels,), 1.5))
        self.raw = nn.Parameter(torch.tensor([-1.0]))
        self.frozen = nn.Parameter(torch.tensor(0.3), requires_grad=False)
        self.register_buffer("offset", torch.full((channels,), 0.25))

    def forward(self, x):
        return self.gain * torch.tanh(functional.softplus(self.raw) * x + self.offset) + self.frozen


AGREEING = {
    "straight through": with_backward(windowed).apply,
    "straight through, inside": lambda x: x * with_backward(windowed).apply(x),
    "detach": lambda x: x + (x.round() - x).detach(),
    "tensor hook": hooked,
    "parameter hook": with_parameter_hook(),
    "module hook": with_module_hook(),
    "data": through_data,
    "no_grad": clamped_unseen,
    "masks": Holding(masked_logarithm, a=torch.tensor([2.0])),
    "nested masks": nested_masks,
    "masked_scatter": lambda x: x.masked_scatter(x > 0, x.masked_select(x > 0).sqrt()),
    "in place": nn.Sequential(nn.ELU(inplace=True), nn.Identity()),
    "NaN behind where": lambda x: torch.where(x > 0, x.sqrt(), x),
    "clamp": lambda x: x.clamp(-1, 2),
    "abs": torch.abs,
    "maximum": lambda x: torch.maximum(x, torch.zeros_like(x)),
    "max of pieces": lambda x: torch.stack([x, -x, 0.5 * x + 1], -1).max(-1).values,
    "assertion": asserting,
    "table": Holding(interpolated, knots=torch.linspace(-2, 2, 9) ** 2),
    "small network": Holding(
        lambda m, x: m.net(x[..., None])[..., 0], net=nn.Sequential(nn.Linear(1, 2), nn.Tanh(), nn.Linear(2, 1))
    ),
    "two inputs": lambda a, b: functional.silu(a) * b.clamp(-2, 2),
    "channels": Scaled(WIDTH),
    "uneven channels": Holding(lambda m, x: x * torch.sigmoid(m.a * x), a=torch.linspace(0.5, 2, WIDTH)),
    "over channels": Holding(lambda m, x: x * (x.pow(2).mean(-1, keepdim=True) + m.a).rsqrt(), a=torch.tensor(0.1)),
    "over channels, custom": lambda x: x / (1 + with_backward(windowed).apply(x).sum(-1, keepdim=True) ** 2),
}


@pytest.mark.parametrize("name", AGREEING)
def test_values_and_gradients_are_those_of_pytorch(name):
    assert_agrees(imported(AGREEING[name]), AGREEING[name])


def counting(module, x):
    module.calls += 1
    return x


def projecting(module, x):
    module.a.data.clamp_(0, 0.25)
    return module.a * x


def with_fallback(x):
    try:
        return torch.fft.ifft(torch.fft.fft(x)).real
    except Exception:
        return x


STRAY = nn.Parameter(torch.ones(1))
REFUSED = [
    (nn.Dropout(), "is random: it calls aten.bernoulli"),
    (nn.RReLU().eval(), "is random"),
    (lambda x: x * random.random(), "is random: it draws from Python's"),
    (nn.BatchNorm1d(WIDTH), "keeps state"),
    (Holding(counting, calls=0), "keeps state: a call changes its calls"),
    (Holding(projecting, a=torch.tensor(0.5)), "keeps state: a call changes its a"),
    (Holding(lambda m, x: 2 * x if m.training else x), "differs between training and evaluation mode"),
    (lambda x: x - x.mean(), "depends on the batch"),
    (lambda x: x * x.mean((2, 3), keepdim=True), "other pixels or tokens"),
    (lambda x: x.softmax(0), "depends on the batch"),
    (with_backward(lambda g, x: g - g.mean(0)).apply, "one example's gradient uses the other"),
    (lambda x: x if x.sum() > 0 else -x, "branches in Python"),
    (lambda x: x.tanh() if (x > 1e9).any() else x, "branches in Python"),
    (lambda x: x / x.abs().max().item(), "into a Python number"),
    (Holding(lambda m, x: x * m.a * m.a.item(), a=torch.tensor(0.5)), "reads a as a Python number"),
    (lambda x: x / x.shape[-1], "depends on the shape"),
    (lambda x: x / len(x), "depends on the shape"),
    (lambda x: x * x.dim(), "depends on the shape of its input: with 3 axes"),
    (lambda x: torch.cat([x, -x], -1), r"changes the shape, from \(2, 14\) to \(2, 28\)"),
    (lambda x: x.cumsum(-1), "mixes channels"),
    (nn.LayerNorm(WIDTH), "cannot be built at another width"),
    (lambda x: torch.fft.fft(x).real, "uses the operator aten._fft_r2c"),
    (with_fallback, "uses the operator aten._fft"),
    (Holding(lambda m, x: m.a * x if m.a < 9 else x @ x, a=torch.tensor(0.5)), "uses the operator aten.mm"),
    (lambda x: x * torch.from_numpy(np.tanh(x.detach().numpy())), "NumPy"),
    (with_backward(lambda g, x: g.clamp(-1e6, 1e6)).apply, "not linear in the gradient"),
    (lambda x: x * STRAY, "parameter that is not registered"),
    (lambda x: (x, x), "must return one tensor"),
    (lambda x: 1 / 0, "raised ZeroDivisionError"),
    (lambda x: ((x.double() + 1e9) - 1e9).float(), "differs from its translation"),
    (nn.Threshold, r"needs threshold and value"),
    (3, "neither a torch.nn.Module nor a function"),
]


@pytest.mark.parametrize(("original", "cause"), REFUSED, ids=[cause for _, cause in REFUSED])
def test_what_cannot_be_translated_is_refused_with_the_cause(original, cause):
    with pytest.raises(actbench.InputError, match=cause):
        actbench.from_torch(original)
    assert not ACTIVATIONS.own


@pytest.mark.parametrize(
    ("original", "operator", "wrong", "message"),
    [
        (torch.sin, "sin", jnp.tanh, r"at z = -?1[.\d]*, the value is -?0\.84\d+ in PyTorch and -?0\.76\d+ in JAX"),
        (torch.sin, "cos", jnp.ones_like, r"the gradient of z is .* in PyTorch"),
        (lambda x: x.where(x <= 1.3, 0), "le", jnp.less, r"at z = 1.3, the value is 1.3 in PyTorch and 0 in JAX"),
        (torch.atan, "atan", lambda z: jnp.where(z > 1e20, 0, jnp.atan(z)), r"at z = [\d.]+e\+2\d, the value is 1\.57"),
        (Holding(lambda m, x: x + m.a.sin(), a=torch.tensor(0.0)), "cos", jnp.ones_like, "the gradient of a is"),
    ],
    ids=["value", "gradient", "corner", "extreme", "moved parameter"],
)
def test_a_fault_in_the_translation_is_refused_with_the_input_and_both_values(
    monkeypatch, original, operator, wrong, message
):
    monkeypatch.setitem(interpreter._FUNCTIONS, operator, wrong)
    with pytest.raises(actbench.InputError, match=message):
        actbench.from_torch(original)


def test_the_users_module_and_generators_are_left_as_they_were():
    module = Holding(projecting, a=torch.tensor(0.5)).double().eval()
    torch.manual_seed(3)
    state = torch.get_rng_state()
    with pytest.raises(actbench.InputError):
        actbench.from_torch(module)
    with torch.no_grad():
        assert imported(Scaled, channels=4).learned == ("gain", "raw")
    assert (module.a.item(), module.a.dtype, module.a.grad, module.training) == (0.5, torch.float64, None, False)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_branch_on_a_parameter_follows_it():
    module = Holding(lambda m, x: m.a * x if m.a > 0 else m.a * x.sin(), a=torch.tensor(0.5))
    activation = imported(module)
    module.a.data.fill_(-0.5)
    assert_agrees(activation.with_knobs({"a": -0.5}), module)


def test_parameters_follow_the_width_and_only_learned_ones_are_knobs():
    activation = imported(Scaled)
    assert activation.knobs == {"gain": 1.5, "raw": -1.0}
    assert [activation.knob_shape(name, 9) for name in activation.learned] == [(9,), ()]
    assert_agrees(activation, Scaled(9), x=rows(9))
    assert activation.identity == imported(Scaled(4)).identity
    assert_agrees(imported(nn.LayerNorm, normalized_shape=4), nn.LayerNorm(9), x=rows(9))


@pytest.mark.parametrize("shape", [(3, 1, 1), (1, 3, 1), (1, 1, 3)])
def test_the_channels_may_be_on_another_axis(shape):
    activation = imported(Holding(lambda m, x: torch.where(x > 0, x, m.a * x), a=torch.full(shape, 0.25)))
    assert_agrees(activation, Holding(lambda m, x: functional.prelu(x, m.a), a=torch.full((WIDTH,), 0.25)))
    assert activation.knob_shape("a", WIDTH) == (WIDTH,)


def test_uneven_starts_are_stretched_to_another_width():
    activation = imported(Holding(lambda m, x: m.a * x, a=torch.tensor([1.0, 2.0, 3.0])))
    assert activation(np.ones(6)).tolist() == [1, 1, 2, 2, 3, 3]


def test_a_random_start_needs_enough_channels_to_stand_for_its_distribution():
    class Drawn(Holding):
        def __init__(self, channels):
            super().__init__(lambda m, x: m.a * x, a=torch.randn(channels))

    for channels, fix in ((1, "Give it a fixed start"), (8, "Build it with 256 channels")):
        with pytest.raises(actbench.InputError, match=f"draws a at random.*{fix}"):
            actbench.from_torch(Drawn, channels=channels)
    assert imported(Drawn).definition.translation.has_random_start
    assert imported(Drawn).identity == imported(Drawn, channels=256).identity
    assert imported(built := Drawn(1)).knobs == {"a": pytest.approx(built.a.item())}


def test_a_start_that_depends_on_the_width_is_refused():
    class Shared(Holding):
        def __init__(self, channels):
            super().__init__(lambda m, x: m.a * x, a=torch.ones(channels) / channels)

    with pytest.raises(actbench.InputError, match="starts a at a value that depends on the width"):
        actbench.from_torch(Shared, channels=8)


@pytest.mark.parametrize(
    ("original", "gate"),
    [
        (lambda x: functional.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1], "first"),
        (lambda x: functional.silu(x.chunk(2, 1)[1]) * x.chunk(2, 1)[0], "second"),
        (lambda x: functional.silu(x[..., ::2]) * x[..., 1::2], "even"),
        (lambda x: functional.silu(x[..., 1::2]) * x[..., ::2], "odd"),
    ],
)
def test_the_half_that_goes_through_the_function_is_the_gate(original, gate):
    activation, g, u = imported(original), rows(), rows(seed=4)
    assert activation.definition.translation.gate == gate
    np.testing.assert_allclose(activation(g, u), resolve("swiglu")(g, u), rtol=1e-6)


@pytest.mark.parametrize("name", ["masks", "channels", "over channels"])
def test_forward_mode_and_second_derivatives_are_those_of_pytorch(name):
    original, x = AGREEING[name], rows()[8:24]
    activation, tensor = imported(original), torch.tensor(x, requires_grad=True)
    (first,) = torch.autograd.grad(original(tensor).sum(), tensor, create_graph=True)
    (second,) = torch.autograd.grad((first**2).sum(), tensor)
    ours = jax.jit(jax.grad(lambda x: (jax.grad(lambda x: activation(x).sum())(x) ** 2).sum()))(x)
    assert_close(ours, second.numpy(), "second derivative")
    _, tangent = torch.autograd.functional.jvp(original, tensor, tensor.cos())
    assert_close(jax.jvp(activation, (x,), (np.cos(x),))[1], tangent.numpy(), "forward mode")


def test_an_import_hides_no_built_in_unless_it_is_asked_to():
    assert [actbench.from_torch(each) for each in (nn.SiLU(), nn.Softsign)] == ["torch_silu", "softsign"]
    for name in ("two words", "gated", 3):
        with pytest.raises(actbench.InputError, match="name"):
            actbench.from_torch(nn.SiLU(), name=name)


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, alpha):
        ctx.save_for_backward(x)
        ctx.alpha = alpha
        return (x > 0).float()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (1 + (ctx.alpha * ctx.saved_tensors[0]) ** 2), None


def swish(x, b: float):
    return x * torch.sigmoid(b * x)


@pytest.mark.parametrize("original", [swish, lambda x, beta: swish(x, beta), Spike, Spike.apply])
def test_a_number_that_was_left_out_is_not_taken_for_a_second_projection(original):
    with pytest.raises(actbench.InputError, match=r"needs a value for (b|beta|alpha)\."):
        actbench.from_torch(original)


def test_a_number_that_is_given_is_a_constant():
    assert_agrees(imported(swish, b=2.0), lambda x: swish(x, 2.0))
    assert actbench.from_torch(with_backward(lambda g, x: g).apply) == "custom"


def mish(x):
    return x.mul(torch.tanh(functional.softplus(x)))


def geglu(gate, value):
    return functional.gelu(gate) * value


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_shows_its_arguments():
    assert imported(torch.jit.script(geglu)).identity == imported(geglu).identity
    with pytest.raises(actbench.InputError, match="swish needs a value for b"):
        actbench.from_torch(torch.jit.script(swish))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("original", "name"), [(mish, "mish"), (nn.PReLU(), "PReLU")])
def test_torchscript_is_imported_as_its_source_is(original, name):
    activation = imported(scripted := torch.jit.script(original))
    assert (activation.definition.translation.name, activation.identity) == (name, imported(original).identity)
    for _ in range(3):  # It is optimised after these calls.
        scripted(torch.ones(2, WIDTH, requires_grad=True)).sum().backward()
    assert_agrees(imported(scripted), original)
