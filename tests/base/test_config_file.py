import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from surefoot.base.config_file import parse_pairs, read_config_file
from surefoot.base.errors import InputError

KNOWN = ["num_envs", "gamma"]
CLEAN = "# Réglages\nnum_envs = 4\n\ngamma = 0.9\n"


def read(data):
    Path("c.toml").write_bytes(data)
    return read_config_file(Path("c.toml"), KNOWN)


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("num_envs", "  Num-Envs").encode(),
        CLEAN.replace(" ", "\N{NO-BREAK SPACE}").encode(),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(data):
    assert read(data) == {"num_envs": 4, "gamma": 0.9}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"num_envs = 4\ngamma = 0,9\n", "line 2.*'gamma = 0,9'.*a point in decimals"),
        (b"gama = 0.9", "no setting 'gama'. Did you mean gamma"),
        (b"num_envs = 1\nnum-envs = 2", "sets num_envs twice"),
        (b"#" * (2 << 20), "over 1 MiB"),
        (b"gamma = " + b"[" * 5000, "deeply nested"),
    ],
    ids=range(5),
)
def test_a_bad_file_is_refused_with_its_cause(data, message):
    with pytest.raises(InputError, match=message):
        read(data)


@given(st.binary(max_size=30) | st.text("gam=[]\"'.0e\n ", max_size=20).map(str.encode))
def test_any_bytes_give_known_settings_or_our_error(data):
    try:
        settings = read(data)
    except InputError as error:
        settings = {} if "c.toml" in str(error) else {"unnamed": error}
    assert settings.keys() <= set(KNOWN)


@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(), st.lists
    )
)
def test_a_pair_reads_back_any_json_value(value):
    assert parse_pairs([f"key={json.dumps(value)}"]) == {"key": value}


def test_pairs_take_python_literals_and_bare_text():
    pairs = ["a=True", "b=(1, 2)", "c=8x8", "d=x=y", "e=", "f=__import__('os')"]
    assert list(parse_pairs(pairs).values()) == [True, (1, 2), "8x8", "x=y", "", "__import__('os')"]
    with pytest.raises(InputError, match="KEY=VALUE"):
        parse_pairs(["gravity"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_quoted_text_comes_through_unchanged(encoding):
    text = "a\N{NO-BREAK SPACE}b # é’s"
    line = f'gamma\N{NO-BREAK SPACE}= "{text}"\n'
    assert read(line.encode(encoding)) == {"gamma": text}
