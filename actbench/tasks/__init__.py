"""Tasks: output heads, losses and metrics. Only `metrics` is free of JAX, so this file imports nothing."""
