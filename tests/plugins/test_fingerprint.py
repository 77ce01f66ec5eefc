import pytest

from actbench.errors import InputError
from actbench.plugins import Source, load_plugins
from actbench.resolve import resolve

PLUGIN = """import jax
import actbench
from neighbour import shift

SCALE = 2.0

def inner(z):
    return SCALE * z

@actbench.activation
def mine(z, a=0.1):
    return inner(z) + a * shift(z)

@actbench.activation
def other(z):
    return 3.0 * z

@actbench.activation
@jax.custom_jvp
def ruled(z):
    return z * z

@ruled.defjvp
def rule(primals, tangents):
    return ruled(*primals), 2.00 * primals[0] * tangents[0]
"""
NEIGHBOUR = "def shift(z):\n    return z + 1.0\n"


@pytest.fixture
def identity(tmp_path):
    def load(name, plugin=PLUGIN, neighbour=NEIGHBOUR):
        (tmp_path / "plugin.py").write_bytes(plugin.encode())
        (tmp_path / "neighbour.py").write_text(neighbour)
        load_plugins([tmp_path / "plugin.py"])
        return resolve(name).identity

    yield load
    load_plugins([])


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [("mine", "+ a", "- a"), ("mine", "SCALE * z", "SCALE + z"), ("mine", "= 2.0", "= 2.5"), ("ruled", "2.00", "2.01")],
)
def test_an_edit_that_the_function_can_reach_changes_it(identity, name, old, new):
    assert identity(name) != identity(name, PLUGIN.replace(old, new))


def test_an_edited_neighbour_is_read_afresh_and_changes_it(identity):
    before = identity("mine")
    assert identity("mine", neighbour=NEIGHBOUR.replace("1.0", "7.0")) != before
    assert resolve("mine(a=1)")(0.0) == 7


@pytest.mark.parametrize(("old", "new"), [("3.0 * z", "4.0 * z"), ("\n", "\r\n"), ("\n\n", "\n\n\n")])
def test_other_edits_do_not(identity, old, new):
    assert identity("mine") == identity("mine", PLUGIN.replace(old, new))


def test_a_name_is_gone_once_its_plugin_is(identity):
    identity("mine")
    load_plugins([])
    with pytest.raises(InputError, match="unknown activation"):
        resolve("mine")


def test_two_plugins_cannot_define_one_name(identity, tmp_path):
    identity("mine")
    (tmp_path / "copy.py").write_text(PLUGIN)
    with pytest.raises(InputError, match="already defined"):
        load_plugins([tmp_path / "plugin.py", tmp_path / "copy.py"])


@pytest.mark.parametrize("decorator", ["optimizer", "loss", "metric(higher_is_better=True)", "source", "model"])
def test_a_plugin_of_another_kind_in_the_same_file_leaves_it_alone(decorator):
    def digest(text):
        return Source("plugin.py", text, PLUGIN.splitlines().index("def mine(z, a=0.1):"), b"").digest

    assert digest(f"{PLUGIN}\n@actbench.{decorator}\ndef extra(a, b, c):\n    return a\n") == digest(PLUGIN)
    assert digest(f"{PLUGIN}\n@unknown_effect\ndef extra(a, b, c):\n    return a\n") != digest(PLUGIN)


def test_the_digest_is_that_of_release_0_2_0(identity):
    assert identity("mine")["version"] == "6849225c36cca25f"
