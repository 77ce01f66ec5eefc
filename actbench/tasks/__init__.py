"""Tasks, with their output heads, losses and metrics. This file imports nothing, so `metrics` loads without JAX."""
