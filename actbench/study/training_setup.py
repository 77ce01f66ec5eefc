"""The optimiser, loss and metrics that a config names, and warnings about `train` keys that they do not read."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from actbench.config import Settings, TrainSettings
from actbench.errors import concerning
from actbench.plugins import BoundPlugin
from actbench.tasks.losses import resolve_loss
from actbench.tasks.scoring import resolve_metrics
from actbench.training.optimizers import BUILTIN, resolve_optimizer


@dataclass(frozen=True)
class TrainingSetup:
    """None stands for a built-in."""

    optimizer: BoundPlugin | None
    loss: BoundPlugin | None
    metrics: Mapping[str, BoundPlugin | None]

    @classmethod
    def of(cls, settings: Settings) -> "TrainingSetup":
        """Check every name and argument. This needs no data."""
        with concerning("train.optimizer"):
            optimizer = resolve_optimizer(settings.train)
        with concerning("train.loss"):
            loss = resolve_loss(settings.train)
        with concerning("data.metrics"):
            return cls(optimizer, loss, resolve_metrics(settings.data.metrics))

    def warnings(self, train: TrainSettings) -> Iterator[str]:
        changed = train.model_dump(exclude_defaults=True).keys()
        if self.optimizer or train.optimizer == "muon":
            read = () if self.optimizer else BUILTIN[train.optimizer]
            for key in sorted(changed & {key for keys in BUILTIN.values() for key in keys} - set(read)):
                yield f"train.{key} has no effect on the optimiser {train.optimizer}."
        if "decay_fraction" in changed and train.schedule != "wsd":
            yield f"train.decay_fraction has no effect on the {train.schedule} schedule. Set train.schedule to wsd."
        for bound, key in ((self.optimizer, "weight_decay"), (self.loss, "label_smoothing")):
            parameter = bound.plugin.parameters.get(key) if bound and key not in bound.arguments else None
            if bound and parameter and parameter.default:
                name = bound.plugin.name
                yield (
                    f"train.{key} is 0, so {name} keeps its own default, {key}={parameter.default!r}. "
                    f"Write {name}({key}=0) for none."
                )
