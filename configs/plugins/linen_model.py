"""A model of one's own in Flax Linen, for images. configs/own_model_linen.py runs it."""

from flax import linen as nn

import actbench


@actbench.model
def pooled(act, in_shape, out_dim, rngs, width=32, dropout=0.1):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            x = act.conv(x.shape[-1], 8, kernel_size=(3, 3))(x)
            x = nn.BatchNorm(use_running_average=not train, momentum=0.9)(x)
            x = nn.avg_pool(x, (2, 2), strides=(2, 2)).reshape(len(x), -1)
            x = act.dense(x.shape[-1], width)(x)
            return nn.Dense(out_dim)(nn.Dropout(dropout, deterministic=not train)(x))

    return Net()
