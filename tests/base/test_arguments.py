import json
from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from surefoot.base.arguments import arguments_from_json, arguments_to_json

others = st.sampled_from([Path("a/b"), np.float32(0.1), np.int64(3), np.eye(2, dtype=np.int8)])
keys = st.text(max_size=5) | st.integers() | st.just("tuple") | st.just((1, 2))
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | others,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(keys, inner),
    max_leaves=6,
)


@given(values)
def test_arguments_come_back_with_their_types(value):
    text = json.dumps(arguments_to_json({"x": value}))
    assert repr(arguments_from_json(json.loads(text))) == repr({"x": value})


def test_other_objects_have_no_saved_form():
    assert arguments_to_json({"x": [print]}) is None
