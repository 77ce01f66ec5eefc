"""The training step and loop, optimisers, evaluation, checkpoints and cost. Nothing here knows about stages."""
