from tests.activations.conftest import plugin

__all__ = ["plugin"]
