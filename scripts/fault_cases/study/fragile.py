"""An activation that passes planning, and raises in training while a file named `broken` lies beside it."""

import threading
from pathlib import Path

import jax
import jax.numpy as jnp

import actbench


@actbench.activation
def fragile(z: jax.Array) -> jax.Array:
    if threading.current_thread() is not threading.main_thread() and Path(__file__).with_name("broken").exists():
        raise RuntimeError("out of order")
    return z * jnp.tanh(z * z)
