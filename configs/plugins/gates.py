"""Gated units of one's own, which take both projections. configs/own_gate.py compares them with SwiGLU."""

import jax
import jax.numpy as jnp

import actbench


@actbench.activation(kind="gated", ranges={"limit": (0, None)})
def clamped(g, u, limit=7.0, alpha=1.702):
    """c s(alpha c) (clip(u, -limit, limit) + 1), with c = min(g, limit).

    This is the clamped SwiGLU of gpt-oss. It computes in float32, so that half precision does not round the sigmoid.
    """
    c = jnp.minimum(g.astype(jnp.float32), limit)
    other = jnp.clip(u.astype(jnp.float32), -limit, limit) + 1
    return (c * jax.nn.sigmoid(alpha * c) * other).astype(g.dtype)
