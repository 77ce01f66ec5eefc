"""The number of steps of a model's runs, where the config gives it in epochs or in tokens per parameter."""

from actbench.config import TrainSettings
from actbench.data import TrainingData
from actbench.errors import InputError
from actbench.models import PLAIN, ModelConfig, ModelSpec, Network
from actbench.models.budget import reference_of


def in_steps(train: TrainSettings, model: ModelSpec, data: TrainingData) -> TrainSettings:
    """The parameters are those of the model as written, embeddings included, so all its arms get the same steps."""
    if train.tokens_per_param is None:
        return train.in_steps(data.examples_per_epoch)
    if model.context is None:
        raise InputError(
            f"train.tokens_per_param needs text, and this task is {data.task.name}. Give train.steps or train.epochs."
        )
    written = ModelConfig(model, PLAIN, "lecun", data.in_shape, data.task.out_dim)
    return train.in_steps(Network(reference_of(written)).size / model.context)
