"""Users' models that declare every kind of site, and give penalties from inside transformations."""

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx

import actbench


@actbench.activation(ranges={"alpha": (0, 1)})
def bounded(z, alpha=0.25):
    return jnp.where(z > 0, z, alpha * z)


class Block(nnx.Module):
    def __init__(self, act, width, hidden, l1):
        self.act, self.l1 = act, l1
        self.norm, self.gate, self.score = act.norm("layer", width), act.gate(width, width), act.router(width)
        self.up, self.down = act.dense(width, hidden, activated=False), act.linear(hidden, width)

    def __call__(self, x):
        normed = self.norm(x)
        h = self.up(normed)
        if self.l1:
            self.act.penalty("l1", self.l1 * jnp.abs(h).mean())
        return x + self.gate(self.down(h), normed) * self.score(normed)


class Stack(nnx.Module):
    """Two blocks in one stack of weights, which `form` applies in turn or, for "vmap", side by side."""

    def __init__(self, act, width, hidden, l1, form):
        self.form = form
        self.stack = nnx.vmap(lambda _: Block(act, width, hidden, l1))(jnp.arange(2))

    def __call__(self, x):
        graph, stacked = nnx.split(self.stack)

        def block(x, state):
            return nnx.merge(graph, state)(x)

        if self.form == "vmap":
            return jax.vmap(block, (None, 0))(x, stacked).mean(0)
        if self.form == "scan":
            return nnx.scan(lambda x, block: nnx.remat(Block.__call__)(block, x), out_axes=nnx.Carry)(x, self.stack)
        wrapped = {
            "jit": jax.jit(block),
            "cond": lambda x, state: jax.lax.cond(x.sum() < jnp.inf, block, lambda x, _: x, x, state),
            "while": lambda x, state: jax.lax.while_loop(lambda x: x.sum() > jnp.inf, lambda x: block(x, state), x),
        }.get(self.form, block)
        states = [jax.tree.map(lambda array, index=index: array[index], stacked) for index in range(2)]
        if self.form == "sides":
            return (block(x, states[0]) + block(x, states[1])) / 2
        return wrapped(wrapped(x, states[0]), states[1])


@actbench.model(adjusts="hidden")
def own(act, in_shape, out_dim, rngs, width=8, hidden=48, l1=0.0, form="blocks"):
    embed = act.linear(in_shape[0], width)
    if form == "blocks":
        trunk = act.blocks(2, lambda _: Block(act, width, hidden, l1))
    else:
        trunk = Stack(act, width, hidden, l1, form)
    return nnx.Sequential(embed, trunk, act.head(width, out_dim))


@actbench.model(adjusts="hidden")
def own_linen(act, in_shape, out_dim, rngs, width=8, hidden=48, l1=0.0, form="blocks"):
    class LinenBlock(nn.Module):
        @nn.compact
        def __call__(self, x, _=None):
            normed = act.norm("layer", width, name="norm")(x)
            h = act.dense(width, hidden, activated=False, name="up")(normed)
            if l1:
                act.penalty("l1", l1 * jnp.abs(h).mean())
            y = x + act.gate(width, width, name="gate")(act.linear(hidden, width)(h), normed) * act.router(width)(
                normed
            )
            return (y, None) if form == "scan" else y

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = act.linear(in_shape[0], width)(x)
            if form == "scan":
                x, _ = nn.scan(LinenBlock, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)()(
                    x, None
                )
            else:
                x = act.blocks(2, lambda index: LinenBlock(name=f"block{index}"))(x)
            return act.head(width, out_dim)(x)

    return Net()


@actbench.model
def careless(act, in_shape, out_dim, rngs, width=8, fault="unused"):
    model = nnx.Sequential(act.dense(in_shape[0], width), act.head(width, out_dim))
    model.unused = act.gate(width, width)
    if fault == "early":
        act.penalty("size", 1.0)
    return nnx.Sequential(model, lambda y: act.penalty("rows", y.sum(1)) or y) if fault == "shape" else model
