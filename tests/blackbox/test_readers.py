"""What programs print, and how users write variables."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from surefoot.base.errors import InputError
from surefoot.blackbox.printed import parse_output
from surefoot.blackbox.variables import Variable, parse_bounds, parse_bounds_table, to_space

FINITE = st.floats(allow_nan=False, allow_infinity=False)


@given(
    FINITE,
    st.sampled_from(["{}", "step 3\r\nloss2 = {}\r\n\r\n", "50%\r\x1b[1m{}\x1b[0m", "f: {} m"]),
)
def test_any_number_is_read_back(value, layout):
    for text in (repr(value), f"{value:.17E}".replace("E", "D")):
        assert parse_output(layout.format(text), None, many=False) == [value]


@pytest.mark.parametrize(
    ("text", "pattern", "many", "expected"),
    [
        ("0,125", None, False, [0.125]),
        ("-12,5e-1", None, False, [-1.25]),
        ("The cost is 3.", None, False, [3]),
        ("-inf", None, False, [float("-inf")]),
        ("loss 9\nloss 4 after 7 s\ndone", r"loss (\S+)", False, [4]),
        ("[1,2.5, -3e2]", None, True, [1, 2.5, -300]),
    ],
)
def test_printed_values(text, pattern, many, expected):
    assert parse_output(text, pattern and re.compile(pattern), many=many) == expected


@pytest.mark.parametrize(
    "text", ["", "3\ndone", "1,234", "epoch 3 loss 4", "information", "v1.2.3"]
)
def test_what_is_not_one_number_fails(text):
    with pytest.raises(ValueError, match="it printed"):
        parse_output(text, None, many=False)


@given(FINITE, FINITE)
def test_every_way_to_write_a_range_agrees(low, high):
    expected = {"x0": Variable(low, high)}
    for words in ([f"{low}:{high}"], [f"x0={low},{high}"], [str(low), str(high)]):
        assert parse_bounds(words, None) == expected
    for entry in ([low, high], f"{low}:{high}", {"Low": low, "HIGH": high}):
        assert parse_bounds_table({"x0": entry}) == expected


@given(st.lists(st.text("ab=:,.-1e9logint[] ", max_size=12), min_size=1, max_size=3))
def test_any_text_is_read_or_refused_clearly(words):
    try:
        variables = parse_bounds(words, None)
        assert not variables or len(to_space(variables, None).x0) == len(variables)
    except InputError:
        pass


def test_kinds_open_sides_and_fixed_values():
    assert parse_bounds(["n=1:64:LOG:int", "a=0:", "b=2"], None) == {
        "n": Variable(1, 64, True, True),
        "a": Variable(0, None),
        "b": Variable(2, 2),
    }
    with pytest.raises(InputError, match="rate is log-scaled"):
        to_space(parse_bounds(["rate=0:1:log"], None), None)


@pytest.mark.parametrize("text", ["ENERGY-76.4", "profit -$5.20", "real 1m2.345s", "f = - 5"])
def test_a_number_that_can_be_read_in_two_ways_fails(text):
    with pytest.raises(ValueError, match="it printed"):
        parse_output(text, None, many=False)


def test_choices_in_flags_and_in_tables():
    words = ["a=adam, sgd", "b=16,32:choice", "c=1,2,4", "d=true,false"]
    table = {"a": ["adam", "sgd"], "b": {"choices": [16, 32]}, "c": [1, 2, 4], "d": [True, False]}
    expected = [("adam", "sgd"), (16, 32), (1, 2, 4), (True, False)]
    for variables in (parse_bounds(words, None), parse_bounds_table(table)):
        assert [variable.choices for variable in variables.values()] == expected
    assert parse_bounds(["a=1.50,02:choice"], None, as_text=True)["a"].choices == ("1.50", "02")
