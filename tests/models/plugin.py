"""Models as users write them, the mistaken ones included."""

import math

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx

import actbench


@actbench.model
def sequential(act, in_shape, out_dim, rngs, width=24):
    """Flax's own layers around `act`'s. The dropout has no stream, so it needs one passed to the call."""
    return nnx.Sequential(
        act.dense(math.prod(in_shape), width),
        nnx.BatchNorm(width, momentum=0.5, rngs=rngs),
        nnx.Dropout(0.2),
        nnx.Linear(width, out_dim, rngs=rngs),
    )


@actbench.model
def bare(act, in_shape, out_dim, rngs):
    return nnx.Sequential(nnx.Linear(in_shape[0], 16, rngs=rngs), act(16), nnx.Linear(16, out_dim, rngs=rngs))


class Flagged(nnx.Module):
    def __init__(self, act, n_in, n_out, width, rngs):
        self.frequencies = jax.random.normal(rngs(), (n_in, 8))
        self.hidden, self.head = act.dense(8, width), act.linear(width, n_out)
        self.norm, self.dropout = nnx.BatchNorm(width, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)

    def __call__(self, x, train):
        x = self.norm(self.hidden(jnp.sin(x @ self.frequencies.astype(x.dtype))), use_running_average=not train)
        return self.head(self.dropout(x, deterministic=not train))


@actbench.model
def flagged(act, in_shape, out_dim, rngs, width=24):
    return Flagged(act, in_shape[0], out_dim, width, rngs)


class Scanned(nnx.Module):
    def __init__(self, act, n_in, n_out, rngs, width, depth, give_rngs):
        @nnx.split_rngs(splits=depth)
        @nnx.vmap
        def blocks(rngs):
            given = {"rngs": rngs} if give_rngs else {}
            return nnx.Sequential(act.dense(width, width, **given), act.dropout(0.1, **given))

        self.embed = act.linear(n_in, width)
        self.blocks = blocks(rngs)
        self.head = act.linear(width, n_out)

    def __call__(self, x):
        layers = nnx.scan(lambda x, block: x + block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return self.head(layers(self.embed(x), self.blocks))


@actbench.model
def scanned(act, in_shape, out_dim, rngs, width=32, depth=3, give_rngs=False):
    return Scanned(act, in_shape[0], out_dim, rngs, width, depth, give_rngs)


@actbench.model
def compact(act, in_shape, out_dim, rngs, width=24):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            x = nn.BatchNorm(use_running_average=not train, momentum=0.5)(act.dense(x.shape[-1], width)(x))
            return nn.Dense(out_dim)(nn.Dropout(0.2, deterministic=not train)(x))

    return Net()


class WithSetup(nn.Module):
    act: object
    n_in: int
    width: int
    n_out: int
    deterministic: bool = True

    def setup(self):
        self.hidden = [self.act.dense(self.n_in, self.width, norm="batch"), self.act.dropout(0.1)]
        self.dropout = nn.Dropout(0.1, deterministic=self.deterministic)
        self.head = self.act.linear(self.width, self.n_out)

    def __call__(self, x):
        return self.head(self.dropout(self.hidden[1](self.hidden[0](x))))


@actbench.model
def with_setup(act, in_shape, out_dim, rngs, width=24):
    return WithSetup(act, in_shape[0], width, out_dim)


@actbench.model
def linen_sequential(act, in_shape, out_dim, rngs, width=24):
    return nn.Sequential([nn.Dense(width), act(width), act.dense(width, width), nn.Dense(out_dim)])


@actbench.model
def linen_scanned(act, in_shape, out_dim, rngs, width=32, depth=3):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return x + act.dense(width, width)(x), None

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            blocks = nn.scan(nn.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=depth)
            return nn.Dense(out_dim)(blocks(name="blocks")(nn.Dense(width)(x), None)[0])

    return Net()


@actbench.model
def convolutional(act, in_shape, out_dim, rngs, width=8):
    return nnx.Sequential(
        nnx.Conv(in_shape[-1], 4, (3, 3), rngs=rngs),
        act.conv(4, width, (3, 3), strides=2, padding="VALID", use_bias=False),
        lambda x: x.mean((1, 2)),
        act.linear(width, out_dim),
    )


@actbench.model
def linen_convolutional(act, in_shape, out_dim, rngs, width=8):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = act.conv(4, width, 3, strides=2, padding="VALID", use_bias=False)(nn.Conv(4, (3, 3))(x))
            return nn.Dense(out_dim)(x.mean((1, 2)))

    return Net()


@actbench.model(adjusts="units")
def in_eights(act, in_shape, out_dim, rngs, units=256):
    if units % 8:
        raise ValueError("eight heads must divide the units")
    return nnx.Sequential(act.dense(in_shape[0], units), act.linear(units, out_dim))


@actbench.model
def next_token(act, in_shape, out_dim, rngs, width=16, context=8, padding="CAUSAL"):
    return nnx.Sequential(
        act.embedding(out_dim, 8), act.conv(8, width, 3, padding=padding), act.linear(width, out_dim, scale=0.0)
    )


class Mistaken(nnx.Module):
    def __init__(self, act, n_in, n_out, mistake):
        self.mistake, self.make_site = mistake, lambda: act(8)
        self.hidden, self.site, self.head = act.linear(n_in, 8), act(8), act.linear(8, n_out)

    def __call__(self, x):
        x = self.hidden(x)
        if self.mistake == "discards":
            self.site(x)
        elif self.mistake == "late":
            x = self.make_site()(x)
        elif self.mistake == "fixed_batch":
            x = self.site(x.reshape(16, 8))
        y = self.head(jax.nn.relu(x))
        return (y, x) if self.mistake == "pair" else y[:, :1] if self.mistake == "narrow" else y


@actbench.model
def mistaken(act, in_shape, out_dim, rngs, mistake="never_calls"):
    return Mistaken(act, in_shape[0], out_dim, mistake)


@actbench.model
def hard_coded(act, in_shape, out_dim, rngs):
    return nnx.Sequential(nnx.Linear(in_shape[0], 8, rngs=rngs), jax.nn.relu, nnx.Linear(8, out_dim, rngs=rngs))


@actbench.model
def enclosed(act, in_shape, out_dim, rngs):
    hidden = act.dense(in_shape[0], 8)
    return nnx.Sequential(lambda x: hidden(x), act.linear(8, out_dim))


@actbench.model
def always_drops(act, in_shape, out_dim, rngs):
    return nn.Sequential([act.dense(in_shape[0], 8), nn.Dropout(0.5, deterministic=False), nn.Dense(out_dim)])


@actbench.model
def no_module(act, in_shape, out_dim, rngs):
    return lambda x: x


class Capped(nn.Module):
    """A language model of Flax's own layers, whose logits have a bias and a soft cap, or are normalised."""

    act: object
    vocabulary: int
    ending: str

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(self.vocabulary, 8)(tokens)
        x = x + self.act.linear(16, 8)(self.act.dense(8, 16)(x))
        logits = nn.Dense(self.vocabulary, bias_init=nn.initializers.normal(1))(x)
        return 2 * jnp.tanh(logits / 2) if self.ending == "cap" else 2 * nn.log_softmax(logits)


@actbench.model
def capped(act, in_shape, out_dim, rngs, context=7, ending="cap"):
    return Capped(act, out_dim, ending)


class Compiled(nnx.Module):
    def __init__(self, inner):
        self.inner = inner

    @nnx.jit
    def __call__(self, x):
        return self.inner(x)


@actbench.model
def compiled(act, in_shape, out_dim, rngs, width=24):
    layers = [act.dense(in_shape[0], width), act.dense(width, width), act.linear(width, out_dim)]
    return Compiled(nnx.Sequential(*layers))


class Declared(nnx.Module):
    """It declares its blocks and its head, has one bare matrix, and may penalise its features."""

    def __init__(self, act, n_in, n_out, rngs, width, penalty):
        self.add, self.penalty = act.penalty, penalty
        self.embed = nnx.LinearGeneral(n_in, (2, width // 2), rngs=rngs)
        self.bare = nnx.Param(jax.random.normal(rngs(), (width, width)) / width**0.5)
        self.blocks = act.blocks(2, lambda _: nnx.Sequential(act.dense(width, width), act.dense(width, width)))
        self.head = act.head(width, n_out)

    def __call__(self, x):
        features = self.blocks(self.embed(x).reshape(len(x), -1) @ self.bare[...].T)
        if self.penalty:
            self.add("size", self.penalty * jnp.square(features).mean())
        return self.head(features)


@actbench.model
def declared(act, in_shape, out_dim, rngs, width=8, penalty=0.0):
    return Declared(act, in_shape[0], out_dim, rngs, width, penalty)


@actbench.model
def linen_declared(act, in_shape, out_dim, rngs, width=8, context=7, penalty=0.0, of_logits=False):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            x = nn.Conv(width, (2,), padding="CAUSAL", name="mix")(nn.Embed(out_dim, width)(tokens))
            x = act.blocks(2, lambda index: act.dense(width, width, name=f"block{index}"))(x)
            outputs = act.head(width, out_dim)(x)
            if penalty:
                act.penalty("size", penalty * jnp.square(outputs if of_logits else x).mean())
            return outputs

    return Net()


@actbench.loss
def mirrored(model, x, y):
    """It calls the model twice, and never on the batch itself."""
    return jnp.square(model(-x) - model(2 * x)).mean(axis=-1)
