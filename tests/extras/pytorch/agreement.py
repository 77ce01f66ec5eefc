"""Compares an imported activation with its original, without any of the importer's own code or points."""

import re

import jax
import numpy as np
import torch

WIDTH = 6


def rows(width=WIDTH, seed=1):
    """Random numbers of several sizes, and the places where activations have corners."""
    rng = np.random.default_rng(seed)
    corners = np.resize([0, 1, -1, 0.5, -0.5, 2, -2, 3, -3, 6, -6, 0], (2, width))
    return np.vstack([rng.uniform(-size, size, (8, width)) for size in (0.3, 2, 7)] + [corners]).astype(np.float32)


def in_pytorch(original, inputs, weights):
    """The output, each input's gradient, and each learned parameter's gradient by its name."""
    tensors = [torch.tensor(each, requires_grad=True) for each in inputs]
    named = original.named_parameters() if isinstance(original, torch.nn.Module) else ()
    learned = {name: each for name, each in named if each.requires_grad}
    result, sources = original(*(each.clone() for each in tensors)), [*tensors, *learned.values()]
    found = [None] * len(sources)
    if result.requires_grad:
        found = torch.autograd.grad((result * torch.tensor(weights)).sum(), sources, allow_unused=True)
    found = [np.zeros(each.shape) if grad is None else grad.numpy() for each, grad in zip(sources, found, strict=True)]
    return result.detach().numpy(), found[: len(inputs)], dict(zip(learned, found[len(inputs) :], strict=True))


def assert_close(ours, theirs, what):
    finite = np.abs(theirs[np.isfinite(theirs)])
    np.testing.assert_allclose(ours, theirs, 2e-3, 2e-4 * max(1, np.median(finite) if finite.size else 1), err_msg=what)


def assert_agrees(activation, original, gate=None, x=None):
    """Compare the compiled activation with the original: values, and the gradients of inputs and parameters.

    `gate` is the index of the half that is g, for an original that halves its input.
    """
    x = rows() if x is None else x
    width, inputs = x.shape[-1], [x, x[::-1, ::-1].copy()][: 1 + activation.two_inputs]
    weights = np.random.default_rng(2).normal(size=x.shape).astype(np.float32)
    order = slice(None, None, -1 if gate else 1)
    value, of_inputs, of_parameters = in_pytorch(
        original, inputs if gate is None else [np.hstack(inputs[order])], weights
    )
    of_inputs = of_inputs if gate is None else np.hsplit(of_inputs[0], 2)[order]

    @jax.jit
    def in_jax(inputs, knobs):
        result, backward = jax.vjp(lambda inputs, knobs: activation(*inputs, **knobs), inputs, knobs)
        return result, *backward(weights)

    knobs = {name: np.full(activation.knob_shape(name, width), start, "f") for name, start in activation.knobs.items()}
    ours, our_inputs, our_knobs = in_jax(inputs, knobs)
    assert_close(ours, value, "value")
    assert_close(np.array(our_inputs), np.array(of_inputs), "gradient of the input")
    for name, theirs in of_parameters.items():
        pattern = rf"{name.replace('.', '_')}_?(\d*)(_shift)?"
        parts = sorted((int(found[1] or 0), key) for key in knobs if (found := re.fullmatch(pattern, key)))
        if theirs.size == width and len(parts) == 1 and knobs[parts[0][1]].ndim:
            assert_close(our_knobs.pop(parts[0][1]), theirs.ravel(), f"gradient of {name}")
        else:
            scalars = np.zeros(theirs.size)
            for index, key in parts:
                scalars[index] = our_knobs.pop(key)
            assert_close(scalars, theirs.ravel(), f"gradient of {name}")
    assert not our_knobs
