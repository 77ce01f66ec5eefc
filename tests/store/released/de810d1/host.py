from pathlib import Path

import jax
import numpy as np

import actbench


def on_host(z):
    with np.load(Path(__file__).with_name("cap.npz")) as stored:
        return np.clip(np.asarray(z), 0, float(stored["cap"])).astype(z.dtype)


@actbench.activation
@jax.custom_jvp
def capped(z):
    return jax.pure_callback(on_host, jax.ShapeDtypeStruct(z.shape, z.dtype), z, vmap_method="expand_dims")


@capped.defjvp
def rule(primals, tangents):
    y = capped(*primals)
    return y, (y == primals[0]) * tangents[0]
