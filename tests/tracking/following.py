"""Has the trackers follow a study folder, as a command does, without planning or training."""

import contextlib
from dataclasses import replace

from actbench.store import StudyFolder
from actbench.study.progress import Progress
from actbench.tracking.driver import tracked


class Told(Progress):
    def __init__(self):
        self.warnings = []

    def warn(self, message):
        self.warnings.append(message)


class Idle:
    name, working = "nothing", contextlib.nullcontext


def tracked_by(study, *names):
    settings = study.manifest.settings
    settings = settings.model_copy(update={"track": settings.track.model_copy(update={"to": names})})
    return replace(study, manifest=study.manifest.model_copy(update={"settings": settings}))


def follow(path):
    """Send a folder to its trackers, and return the warnings."""
    folder, told = StudyFolder(path), Told()
    with tracked(Idle(), folder.manifest(), folder, told) as machines, machines.working():
        pass
    return told.warnings
