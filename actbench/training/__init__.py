"""Training, evaluation, checkpoints and cost. Nothing here knows about stages."""
