import doctest
import json
import pathlib

import pytest

import headrace

# Programs get the other classes from these, and never create one.
CREATED_BY_USERS = [
    name for name in headrace.__all__ if name.islower() or name.endswith(("Options", "Builder", "Type", "Manifest"))
]


@pytest.mark.parametrize("name", CREATED_BY_USERS)
@pytest.mark.drill
def test_each_public_function_and_what_it_takes_has_an_example_that_runs(name):
    thing = getattr(headrace, name)
    example = doctest.DocTestParser().get_doctest(thing.__doc__, {"headrace": headrace, name: thing}, name, None, 0)
    assert example.examples and not doctest.DocTestRunner().run(example).failed


def test_a_stored_file_comes_back_and_a_newer_format_is_refused(dataset, tmp_path):
    manifest, path = headrace.discover(headrace.DataOptions(dataset_path=dataset)), tmp_path / "manifest.json"
    manifest.save(str(path))
    assert headrace.Manifest.load(str(path)) == manifest
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(headrace.HeadraceError, match="format version 99.*Upgrade"):
        headrace.Manifest.load(str(path))


def test_a_relative_path_object_is_a_path(dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (manifest := headrace.discover(headrace.DataOptions(dataset_path=dataset))).save(pathlib.Path("m.json"))
    assert headrace.Manifest.load(pathlib.Path("m.json")) == manifest


def test_a_bad_option_is_a_settings_error():
    with pytest.raises(headrace.SettingsError, match="vocab_size=1: it should be greater"):
        headrace.TokenizerOptions(vocab_size=1)
    with pytest.raises(headrace.SettingsError, match="dataset=a: there is no such setting"):
        headrace.DataOptions(dataset="a")
