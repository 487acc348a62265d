import pytest
from hypothesis import given
from hypothesis import strategies as st

from robustbench_nas import InputError
from robustbench_nas.defenses.adversarial import FGSMRandomStart
from robustbench_nas.plugins.components import create, resolve
from robustbench_nas.plugins.options import Options


def settled(written):
    return Options(lambda **options: None).settle(written, with_defaults=True)


@given(st.text(st.characters(exclude_characters='"')))
def test_a_quoted_value_stays_as_it_is(text):
    assert settled(f'first=1, text = "{text}",last=2') == {"first": 1, "text": text, "last": 2}


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("'True'", "True"),
        ("True", True),
        ("None", None),
        ("8/255", 8 / 255),
        ("[1, 2]", [1, 2]),
        ("(1,2)", [1, 2]),
        ('["A,b", "None"]', ["A,b", "None"]),
        ("Bob's/File.pt", "Bob's/File.pt"),
        (r'"C:\new"', r"C:\new"),
    ],
)
def test_a_value_is_read_as_it_is_meant(written, value):
    assert settled(f"key={written},other=0") == {"key": value, "other": 0}


def test_an_open_quote_is_refused():
    with pytest.raises(InputError, match="quotes"):
        settled('key="a')


def test_a_later_option_is_left_out_at_the_value_that_it_had_before(monkeypatch):
    found = [resolve("defenses", f"fgsm-rs:{text}") for text in ("", "gce=0", "gce=0.5")]
    assert [component.options.get("gce") for component in found] == [None, None, 0.5]
    monkeypatch.setitem(FGSMRandomStart.__init__.__kwdefaults__, "gce", 0.3)
    assert create("defenses", found[0]).gce == 0


def test_a_colon_in_place_of_a_comma_gets_the_right_spelling():
    with pytest.raises(InputError, match="Write torchattacks:PGD,steps=5"):
        resolve("attacks", "torchattacks:PGD:steps=5")
