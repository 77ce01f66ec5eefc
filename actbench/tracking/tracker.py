"""What a follower needs of a tracker, and the table of the trackers that `track.to` may name."""

import abc
import uuid
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import filelock

from actbench.store import StudyFolder, write_bytes
from actbench.store.suite import SuiteFolder

if TYPE_CHECKING:
    from actbench.tracking.runs import TrackedRun


class Kind(NamedTuple):
    title: str
    library: str
    """The client's module. actbench's extra has the same name, unless the client is always installed."""
    tracker: str
    """The `Tracker`, as `module:class`. Only its follower imports it."""


KINDS = {
    "tensorboard": Kind("TensorBoard", "tensorboardX", "actbench.tracking.to_tensorboard:TensorBoard"),
    "wandb": Kind("W&B", "wandb", "actbench.tracking.to_wandb:Wandb"),
    "mlflow": Kind("MLflow", "mlflow", "actbench.tracking.to_mlflow:Mlflow"),
}


class Tracker(abc.ABC):
    """One tracker's client.

    The constructor writes nothing and needs no network. It raises an InputError if the user must act before training.
    """

    at_once: ClassVar[int] = 1
    """The number of threads that may call `send`, each with another run."""

    def __init__(self, folder: StudyFolder) -> None:
        self.folder = folder
        self.notes = folder.path / "tracking"
        """The folder of what followers remember between commands."""

    @property
    @abc.abstractmethod
    def place(self) -> str:
        """Where the user finds the runs, as the end of a sentence."""

    @abc.abstractmethod
    def connect(self) -> dict[str, str]:
        """Return the version of each run that the tracker is known to hold whole, by ID.

        It is called before the first `send`, and again after any has failed.
        """

    @abc.abstractmethod
    def send(self, run: "TrackedRun") -> None:
        """Make the tracker hold this run once, with each step once, whatever part of it an earlier call has sent."""

    def close(self) -> None:  # noqa: B027
        """End whatever the client has started. The process exits soon, whether or not this returns."""

    @property
    def study_name(self) -> str:
        """The folder's name. A task of a suite has the suite's before it, since other suites may have that task too."""
        path = self.folder.path.resolve()
        return f"{path.parent.name}-{path.name}" if SuiteFolder(path.parent).exists() else path.name

    def study_id(self) -> str:
        """Return the random name that keeps this folder's runs apart from equal runs of another. It moves with it."""
        file = self.notes / "study-id"
        with filelock.FileLock(self.notes / ".lock"):
            if not (file.is_file() and file.read_bytes().strip().isalnum()):
                write_bytes(file, uuid.uuid4().hex[:12].encode())
            return file.read_text().strip()
