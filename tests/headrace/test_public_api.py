import doctest
import json

import pytest

import headrace

# Programs get the other classes from these, and never create one.
CREATED_BY_USERS = [
    name for name in headrace.__all__ if name.islower() or name.endswith(("Options", "Builder", "Type", "Manifest"))
]


@pytest.mark.parametrize("name", CREATED_BY_USERS)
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
