"""`RunSpec`: everything that decides the result of a run, with every default resolved, and the run ID that follows."""

from typing import Any, Literal, NamedTuple

from actbench.config.defaults import departures
from actbench.records.base import Record, digest

Treatment = Literal["batch statistics", "coordinates", "decay by role", "separate projections", "routed matrices"]
"""A way in which training adapts to the model or the data.

It measures batch normalisation's statistics afresh for the weights that it scores, keeps coordinates in float32 where
bfloat16 would merge them, and spares gains and biases with several axes from weight decay. Under Muon, it updates
each projection of a fused matrix apart, and treats the matrices of a mixture of experts as hidden ones.
"""


class Computation(NamedTuple):
    """What a trial computes, as the digests by which a study folder recognises runs that it already holds."""

    request: str
    """A digest of what the config asks for, without the source text of the user's code."""
    source_key: str
    """A digest of the request and its source text. The first computation in a folder to need this key takes it."""
    behaviour: str | None
    treatments: tuple[str, ...]
    tracer: str

    @property
    def signature(self) -> str | None:
        """A digest of what the key cannot show, which each run's record keeps. It is None if the key shows all."""
        return digest([self.behaviour, self.treatments]) if self.behaviour or self.treatments else None


class RunSpec(Record):
    """A trial in full. Its runs differ in their seed alone, and a run's ID is the trial's key and that seed.

    Attributes:
        revision: The revision of the training code.
        model: The family, its version, and the arguments that differ from the frozen defaults.
        model_arguments: Every argument of the model at its matched width, written as in Python.
        activation: The function, its version and its knobs.
        init: The rule that draws the initial weights.
        train: Every `train` setting that can change a result, with the length in steps.
        plugins: The user's `optimizer` and `loss`, if `train` names any, with their versions and arguments.
        metrics: The metrics that `data.metrics` adds.
        data: The fingerprint of the training and validation data.
        learning_rate: The peak rate. It is None in the spec that identifies the cost of a step, whatever the rate.
        treatments: The ways in which training adapts to this model and data.
        sources: The digests of the source text of the user's code, which are the versions in the fields above.
        behaviour: A digest of the traced computation, if a user's code is part of it.
        tracer: A digest of the libraries that traced it. Other versions may trace the same code differently.
    """

    revision: int
    model: dict[str, Any]
    model_arguments: dict[str, str]
    activation: dict[str, Any]
    init: str
    train: dict[str, Any]
    plugins: dict[str, Any]
    metrics: dict[str, Any]
    data: str
    learning_rate: float | None
    treatments: tuple[Treatment, ...] = ()
    sources: tuple[str, ...] = ()
    behaviour: str | None = None
    tracer: str = ""

    @property
    def computation(self) -> Computation:
        """The spec's digests. They leave out the values that equal the frozen defaults, so released IDs stay."""
        identity = {
            "revision": self.revision,
            "model": self.model,
            "activation": self.activation,
            "init": self.init,
            "train": departures(self.train, "train.") | self.plugins,
            "data": self.data,
            **({"metrics": self.metrics} if self.metrics else {}),
            **({"learning_rate": self.learning_rate} if self.learning_rate else {}),
        }
        request = digest(self._without_sources(identity))
        return Computation(request, digest(identity), self.behaviour, self.treatments, self.tracer)

    def _without_sources(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._without_sources(inner) for key, inner in value.items()}
        return None if isinstance(value, str) and value in self.sources else value
