"""From a slope to an activation."""
