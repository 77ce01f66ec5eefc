"""Varied slopes. Each has its breaks, the longest piece that mpmath may take at once, and how far it is compared."""

SLOPES = {
    "Phi(z)": ((), None, 1e12),
    "1 / (1 + z^2)": ((), None, 1e12),
    "exp(-z^2 / 2)": ((), None, 1e12),
    "0.5 + 0.5 * tanh(2 * z - 1)": ((), None, 1e12),
    "1 if z > 0 else exp(z)": ((), None, 1e12),
    "min(max(z / 3 + 0.5, 0.1), 1)": ((-1.2, 1.5), None, 1e12),
    "sigmoid(z^3)": ((), None, 1e12),
    "tanh(softplus(z)) if z < 0.7 else sqrt(1 + 1 / z^3)": ((0.7,), None, 1e12),
    "exp(sin(z))": ((), 2, 200),
    "sin(z) / z": ((), 2, 200),
}
SIZES = (1e-6, 1e-3, 0.11, 0.69, 0.71, 1.3, 2.9, 7.7, 19, 55, 200, 1e4, 1e8, 1e12)
