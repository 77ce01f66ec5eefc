"""The activations of torch.nn and of the torch-activation package import and agree, or are refused with a cause.

What each module is gets decided here by running it in PyTorch, with no help from the importer.
"""

import collections
import inspect
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import actbench
from actbench.activations import ACTIVATIONS
from actbench.resolve import resolve
from tests.extras.pytorch.agreement import WIDTH, assert_agrees, assert_close, in_pytorch, rows

pytestmark = pytest.mark.usefixtures("quick_compilation")
NEEDED = {"Threshold": "threshold=0.5, value=-2.0", "MultiheadAttention": "embed_dim=4, num_heads=1"}
REFUSED = {"RReLU": "is random", "MultiheadAttention": "takes 3 inputs"}


@pytest.mark.filterwarnings("ignore:Implicit dimension")
@pytest.mark.parametrize("name", [*nn.modules.activation.__all__, "Identity"])
def test_every_activation_of_pytorch(name):
    spelling = f'torch("torch.nn:{name}", {NEEDED.get(name, "")})'
    if name in REFUSED:
        with pytest.raises(actbench.InputError, match=REFUSED[name]):
            resolve(spelling)
        return
    module = nn.Threshold(0.5, -2.0) if name == "Threshold" else getattr(nn, name)()
    original = (lambda x: module(x[:, :, None, None])[:, :, 0, 0]) if name == "Softmax2d" else module
    assert_agrees(resolve(spelling), original, gate=1 if name == "GLU" else None)


def package_modules():
    """Half of the package imports plotly to draw its manual, and is left out without it."""
    drawing = ("plotly", "plotly.graph_objects", "plotly.io")
    sys.modules.update(dict.fromkeys(drawing, mock.MagicMock()))
    try:
        import torch_activation  # noqa: F401
    finally:
        for name in drawing:
            del sys.modules[name]
    return [
        kind
        for name, file in sorted(sys.modules.items())
        if name.startswith("torch_activation.")
        for kind in vars(file).values()
        if isinstance(kind, type) and issubclass(kind, nn.Module) and kind.__module__ == name
        if not inspect.isabstract(kind)
    ]


def arguments(kind):
    """Parameters are learned wherever they can be."""
    wanted = {"learnable": True, "trainable": True, "input_shape": WIDTH, "channels": WIDTH}
    return {name: value for name, value in wanted.items() if name in inspect.signature(kind).parameters}


def nature(module):
    x = rows()

    def output(x):
        return module(torch.tensor(x)).detach().numpy()

    def is_same(a, b):
        return np.allclose(a, b, 1e-4, 1e-5, equal_nan=True)

    try:
        y = output(x)
        in_pytorch(module, [x], np.ones_like(y))
    except Exception:
        return "fails in PyTorch"
    with torch.no_grad():  # At its start, a parameter may switch the noise off.
        for parameter in module.parameters():
            parameter += 0.1
    y = output(x)
    if not all(is_same(output(x), y) for _ in range(3)):
        return "random"
    if y.shape not in (x.shape, (len(x), WIDTH // 2)):
        return "changes the shape"
    other_examples, other_channels = x.copy(), x.copy()
    other_examples[1::2], other_channels[:, 1::2] = 9 - x[1::2], 9 - x[:, 1::2]
    if not is_same(output(other_examples)[::2], y[::2]):
        return "mixes examples"
    if y.shape != x.shape:
        return "gated"
    return "elementwise" if is_same(output(other_channels)[:, ::2], y[:, ::2]) else "mixes channels"


CAUSES = {
    "fails in PyTorch": "raised|is random|changes the shape|uses the operator",
    "random": "is random",
    "changes the shape": "changes the shape",
    "mixes examples": "depends on the batch|uses the operator",
    "mixes channels": "mixes",
}


def test_every_module_of_torch_activation(monkeypatch):
    monkeypatch.setattr(ACTIVATIONS, "own", {})
    counts, wrong = collections.Counter(), []
    for kind in package_modules():
        torch.manual_seed(0)
        found, module = nature(kind(**arguments(kind))), kind(**arguments(kind))
        try:
            activation = resolve(actbench.from_torch(module, name="theirs"))
        except actbench.InputError as error:
            counts[found, "refused"] += 1
            if not any(cause in str(error) for cause in CAUSES.get(found, "\0").split("|")):
                wrong.append(f"{found}: {error}")
            continue
        counts[found, "imported"] += 1
        try:
            assert found in ("elementwise", "gated", "mixes channels")
            gate = ["first", "second"].index(activation.definition.translation.gate) if found == "gated" else None
            assert_agrees(activation, module, gate)
        except AssertionError as error:
            wrong.append(f"{kind.__name__}, {found}: {error}")
    print(*sorted(counts.items()), sep="\n")
    assert not wrong, "\n".join(wrong)
    assert counts["elementwise", "imported"] > 390


def test_the_comparison_notices_a_wrong_port():
    with pytest.raises(AssertionError, match="value"):
        assert_agrees(resolve("leaky_relu(alpha=0.02)"), nn.LeakyReLU())
    with pytest.raises(AssertionError, match="gradient of the input"):
        assert_agrees(resolve("relu"), lambda x: x.clamp(min=0) + 0.1 * (x - x.detach()))
    with pytest.raises(AssertionError):
        assert_close(np.array([1.0]), np.array([np.nan]), "NaN")
