from tests.activations.conftest import gates, plugin

__all__ = ["gates", "plugin"]
