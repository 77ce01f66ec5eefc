"""A model of one's own in Flax NNX, for signals. configs/own_model_nnx.py runs it."""

from flax import nnx

import actbench

CHANNELS = 24


class Block(nnx.Module):
    def __init__(self, act, width, dropout, rngs):
        self.norm = nnx.BatchNorm(CHANNELS, momentum=0.9, rngs=rngs)
        self.expand = act.conv(CHANNELS, width, kernel_size=5, activated=False)  # The activation is in here.
        self.dropout = nnx.Dropout(dropout, rngs=rngs)
        self.project = act.linear(width, CHANNELS)

    def __call__(self, x):
        return x + self.project(self.dropout(self.expand(self.norm(x))))


class Net(nnx.Module):
    def __init__(self, act, out_dim, width, depth, dropout, rngs):
        @nnx.split_rngs(splits=depth)
        @nnx.vmap
        def blocks(rngs):
            return Block(act, width, dropout, rngs)

        self.stem = nnx.Conv(1, CHANNELS, kernel_size=5, strides=2, rngs=rngs)
        self.blocks = blocks(rngs)
        self.head = nnx.Linear(CHANNELS, out_dim, rngs=rngs)

    def __call__(self, x):
        through = nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return self.head(through(self.stem(x[..., None]), self.blocks).mean(axis=1))


@actbench.model
def scanned(act, in_shape, out_dim, rngs, width=32, depth=2, dropout=0.1):
    return Net(act, out_dim, width, depth, dropout, rngs)
