"""Optimisers, losses, metrics and sources as users write them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import actbench


@actbench.optimizer
def lamb(learning_rate, weight_decay=0.0):
    return optax.lamb(learning_rate, weight_decay=weight_decay)


@actbench.optimizer
def head_only(learning_rate):
    return optax.multi_transform(
        {"trained": optax.adam(learning_rate), "frozen": optax.set_to_zero()},
        lambda params: {name: "trained" if name == "head" else "frozen" for name in params},
    )


@actbench.optimizer
def lion(learning_rate, b1=0.9, weight_decay=0.1):
    return optax.lion(learning_rate, b1, weight_decay=weight_decay)


@actbench.optimizer
def noisy(learning_rate):
    return optax.MultiSteps(
        optax.chain(optax.add_noise(0.01, 0.5, jax.random.key(0)), optax.adafactor(learning_rate)), 1
    )


@actbench.optimizer
def lbfgs(learning_rate):
    return optax.lbfgs()


@actbench.loss
def cross_entropy(model, x, y, label_smoothing=0.0):
    logits = model(x)
    targets = optax.smooth_labels(jax.nn.one_hot(y, logits.shape[-1]), label_smoothing)
    return optax.softmax_cross_entropy(logits, targets)


@actbench.loss
def below_zero(model, x, y):
    return cross_entropy(model, x, y) - 5


@actbench.loss
def gradient_penalty(model, x, y, weight=0.1):
    slope = jax.grad(lambda x: model(x).sum())(x)
    return cross_entropy(model, x, y) + weight * jnp.square(slope).reshape(len(x), -1).mean(axis=1)


@actbench.loss
def curvature_penalty(model, x, y):
    def slope(x):
        return jax.jvp(model, (x,), (jnp.ones_like(x),))[1]

    return cross_entropy(model, x, y) + jnp.square(jax.jvp(slope, (x,), (jnp.ones_like(x),))[1]).mean(axis=1)


@actbench.loss
def hessian_penalty(model, x, y):
    hessians = jax.vmap(jax.hessian(lambda row: model(row[None])[0, 0]))(x)
    return cross_entropy(model, x, y) + jnp.square(hessians).mean(axis=(1, 2))


@actbench.metric(higher_is_better=False)
def mae(outputs, y):
    return jnp.abs(outputs - y).mean(axis=-1)


@actbench.metric(higher_is_better=False)
def error(outputs, y):
    return outputs.argmax(axis=-1) != y


@actbench.metric(higher_is_better=True)
def error_as_gain(outputs, y):
    return outputs.argmax(axis=-1) != y


@actbench.metric(higher_is_better=True)
def top(outputs, y, k=2):
    return (jax.lax.top_k(outputs, k)[1] == y[..., None]).any(axis=-1)


@actbench.source
def line(n=200, offset=1000.0, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, 3))
    return {"x": x, "y": offset + 20 * np.round(x[:, 0] + 0.1 * rng.normal(size=n), 2)}
