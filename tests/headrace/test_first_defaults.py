from typing import Annotated

from headrace.schema import Added, ChangedDefault, Growing, added_fields, first_default


class Later(Growing):
    untouched: int = 1
    added: Annotated[int, Added(2)] = 20
    changed: Annotated[int, ChangedDefault(3)] = 30


def test_the_first_default_outlives_a_new_one():
    assert {name: first_default(Later, name) for name in Later.model_fields} == {
        "untouched": 1,
        "added": 2,
        "changed": 3,
    }


def test_a_changed_default_does_not_make_a_field_an_added_one():
    assert added_fields(Later) == {"added": 2}
