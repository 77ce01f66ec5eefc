import pytest

from actbench.errors import InputError
from actbench.specs import Spec, parse_spec, split_list


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" relu ", Spec("relu")),
        ("f(a=-0.1, n=2, learn=True, on=false)", Spec("f", (), {"a": -0.1, "n": 2, "learn": True, "on": False})),
        ("cnn(8, norm=layer, kernels=[5, 3])", Spec("cnn", (8,), {"norm": "layer", "kernels": (5, 3)})),
        ("gated(elu(alpha=1e-1))", Spec("gated", (Spec("elu", (), {"alpha": 0.1}),))),
    ],
)
def test_reads_names_and_arguments(text, expected):
    assert parse_spec(text) == expected


@pytest.mark.parametrize(
    "text", ["", "f(a=", "os.system('x')", "f(a=9**9**9)", "f(**x)", "f(a=1, a=2)", "f(a=x.y)", "(" * 900, "f" * 3000]
)
def test_refuses_anything_but_a_name_with_plain_values(text):
    with pytest.raises(InputError):
        parse_spec(text)


def test_a_call_is_never_made(tmp_path):
    target = tmp_path / "made"
    assert parse_spec(f"f(a=open({str(target)!r}, 'w'))").kwargs["a"].name == "open"
    assert not target.exists()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("relu,gelu", ["relu", "gelu"]),
        ("['relu', \"f(a=1, b=2)\"]", ["relu", "f(a=1, b=2)"]),
        ("f(s='a,)'), g(k=[1, 2]),", ["f(s='a,)')", "g(k=[1, 2])"]),
        ("[]", []),
    ],
)
def test_splits_at_commas_outside_brackets(text, expected):
    assert split_list(text) == expected
