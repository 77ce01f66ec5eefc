"""Config files, overrides, and the typed settings that they become."""

from actbench.config.data import DataSettings
from actbench.config.loading import Config, default_config, load_config
from actbench.config.settings import (
    BudgetSettings,
    DecisionSettings,
    ExecutionSettings,
    Settings,
    TrainSettings,
)

__all__ = [
    "BudgetSettings",
    "Config",
    "DataSettings",
    "DecisionSettings",
    "ExecutionSettings",
    "Settings",
    "TrainSettings",
    "default_config",
    "load_config",
]
