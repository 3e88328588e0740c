import json
import sys
from pathlib import Path

import pytest

from surefoot.base.errors import InputError
from surefoot.base.user_code import importable_name, load_object


def test_a_file_can_import_its_neighbours_and_shadows_nothing(tmp_path, monkeypatch):
    (tmp_path / "a_neighbour.py").write_text("VALUE = 3")
    (tmp_path / "json.py").write_text("from a_neighbour import VALUE")
    (tmp_path / "lazy.py").write_text("def get():\n    import another\n    return another.VALUE")
    (tmp_path / "another.py").write_text("VALUE = 4")
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert load_object(f"{tmp_path}/json.py:VALUE") == 3
    assert load_object(f"{tmp_path}/lazy.py:get")() == 4
    assert sys.modules["json"] is json
    assert sys.path.index(str(tmp_path)) == len(sys.path) - 1


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("json:dumbs", "Did you mean dumps"),
        ("no_such_module:x", "no module 'no_such_module'"),
        ("missing.py:x", "no file .*missing.py"),
        ("json", "must have the form"),
        ("some/folder:x", "neither a module's name nor a file"),
    ],
)
def test_a_wrong_name_says_what_is_wrong(name, message):
    with pytest.raises(InputError, match=message):
        load_object(name)


def test_an_error_inside_the_users_file_stays_theirs():
    Path("broken.py").write_text("import no_such_module")
    with pytest.raises(ModuleNotFoundError):
        load_object("broken.py:x")


def test_only_what_another_process_can_import_has_a_name():
    assert importable_name(json.dumps) == "json:dumps"
    assert importable_name("env.py:make") == f"{Path.cwd()}/env.py:make"
    assert importable_name(lambda: 0) is None
    assert importable_name(json.JSONDecoder().decode) is None
