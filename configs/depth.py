"""Which activations let a plain MLP train at 2, 8 and 32 layers, and how much is the initialisation's doing?

    scripts/reproduce depth

About six minutes on two cores.
Result: at 32 layers GELU reaches 47.9 to 50.4% under every rule. Tanh needs critical weights for 45.6%, and sigmoid
learns only with them.
Data: MNIST-1D (Greydanus and Kobak) is generated on the spot.
"""

import actbench


def get_config():
    c = actbench.default_config()
    c.data.source = "mnist1d"
    c.models = [f"mlp(width=64, depth={depth})" for depth in (2, 8, 32)]
    c.activations = ["relu", "sigmoid", "tanh", "gelu", "silu", "selu"]
    c.ablations = {"he": {"init": "he"}, "critical": {"init": "critical"}}
    return c
