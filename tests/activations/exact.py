"""The catalogue's formulas as a textbook writes them, in arbitrary precision."""

import mpmath

mp = mpmath.mp.clone()
mp.dps = 80


def sigmoid(z):
    return 1 / (1 + mp.exp(-z))


def softplus(z, beta=1):
    return mp.log1p(mp.exp(beta * z)) / beta


def elu(z, alpha=1):
    return z if z > 0 else alpha * mp.expm1(z)


def clamped_swiglu(g, u, limit=7, alpha=1.702):
    c = min(g, limit)
    return c * sigmoid(alpha * c) * (min(max(u, -limit), limit) + 1)


def polynorm(row, w0=1 / 3, w1=1 / 3, w2=1 / 3, b=0):
    def normalised(values):
        size = mp.sqrt(sum(value**2 for value in values) / len(values) + mp.mpf("1e-6"))
        return [value / size for value in values]

    cubes, squares, plain = (normalised([mp.mpf(z) ** power for z in row]) for power in (3, 2, 1))
    return [w0 * cube + w1 * square + w2 * z + b for cube, square, z in zip(cubes, squares, plain, strict=True)]


def rational(z, **knobs):
    """It starts at the coefficients of the rational_activations package, for version A of degrees 5 and 4."""
    top = [0.029792778657, 0.618373526499, 2.323309062531, 3.051936237265, 1.485420326383, 0.251024496111]
    bottom = [-1.141954835729, 4.393159974992, 0.871471230996, 0.347196623396]
    p = sum(knobs.get(f"a{k}", a) * z**k for k, a in enumerate(top))
    return p / (1 + sum(abs(knobs.get(f"b{k}", b) * z**k) for k, b in enumerate(bottom, 1)))


FORMULAS = {
    "rational": rational,
    "identity": lambda z: z,
    "step": lambda z: mp.mpf(int(z > 0)),
    "sigmoid": sigmoid,
    "tanh": mp.tanh,
    "relu": lambda z: max(0 * z, z),
    "leaky_relu": lambda z, alpha=0.01: z if z > 0 else alpha * z,
    "prelu": lambda z, alpha=0.25: z if z > 0 else alpha * z,
    "elu": elu,
    "selu": lambda z: 1.0507009873554805 * elu(z, 1.6732632423543772),
    "softplus": softplus,
    "gelu": lambda z: z * mp.ncdf(z),
    "gelu_tanh": lambda z: z * (1 + mp.tanh(mp.sqrt(2 / mp.pi) * (z + 0.044715 * z**3))) / 2,
    "gelu_sigmoid": lambda z: z * sigmoid(1.702 * z),
    "silu": lambda z: z * sigmoid(z),
    "swish": lambda z, beta=1: z * sigmoid(beta * z),
    "mish": lambda z: z * mp.tanh(softplus(z)),
    "sine": lambda z, omega=1: mp.sin(omega * z),
    "smooth_leaky": lambda z, a=0.1, tau=1: a * z + (1 - a) * tau * (softplus(z / tau) - mp.log(2)),
    "relu2": lambda z: max(0 * z, z) ** 2,
    "hard_swish": lambda z: z * min(max(z + 3, 0), 6) / 6,
    "snake": lambda z, alpha=1: z + mp.sin(alpha * z) ** 2 / alpha if alpha else z,
    "leaky_relu2": lambda z, alpha=0.5: (z if z > 0 else alpha * z) ** 2,
    "xielu": lambda z, p=0.8, n=0.8: (p * z**2 if z > 0 else n * (mp.expm1(z) - z)) + z / 2,
    "dyt": lambda z, alpha=0.5: mp.tanh(alpha * z),
    "derf": lambda z, alpha=0.5, shift=0: mp.erf(alpha * z + shift),
    "xiprelu": lambda z, p=0.8, n=0.8: (p if z > 0 else n) * z**2 + z / 2,
    "polyrelu": lambda z, w0=1 / 3, w1=1 / 3, w2=1 / 3, b=0: mp.polyval([w0, w1, w2, b], max(0 * z, z)),
}
TWO_INPUTS = {
    "clamped_swiglu": clamped_swiglu,
    "situ_glu": lambda g, u, beta1=4, beta2=25: beta1 * mp.tanh(g / beta1) * sigmoid(g) * beta2 * mp.tanh(u / beta2),
    "drelu": lambda g, u: max(0 * g, g) * max(0 * u, u),
}
GATES = {"glu": "sigmoid", "reglu": "relu", "geglu": "gelu", "swiglu": "silu", "bilinear": "identity"}


def derivatives(function, z):
    """The value, the slope and the curvature, by differences far finer than any float's spacing."""
    z, h = mp.mpf(z), mp.mpf(2) ** -70
    left, middle, right = function(z - h), function(z), function(z + h)
    return float(middle), float((right - left) / (2 * h)), float((right - 2 * middle + left) / h**2)
