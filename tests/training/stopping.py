"""Training a pack to its end, or until it is stopped at a step."""

import threading

from actbench.training.checkpoints import Checkpoints
from actbench.training.loop import train


def trained(pack, folder, stop_at=None):
    stop, steps = threading.Event(), []

    def on_step(step):
        steps.append(step)
        if step == stop_at:
            stop.set()

    return train(pack, Checkpoints(folder), stop, on_step), steps
