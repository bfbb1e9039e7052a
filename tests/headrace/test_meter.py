import pytest

from headrace.meter import Meter, note_share, part_of_piece
from headrace.parallel import map_in_threads
from tests.support.meters import heard


def test_a_piece_moves_by_the_shares_of_its_passes_and_hides_the_meters_in_it():
    with heard() as steps, Meter("outer", 1000).piece(100):
        with part_of_piece(0, 0.5):
            note_share(0.5)
        note_share(0.1)  # a pass that starts again
        Meter("inner", 5).add(1)
        with part_of_piece(0.5, 1):
            note_share(0.5)
    assert {step: [each.done for each in reports] for step, reports in steps.items()} == {"outer": [0, 25, 75, 100]}


def test_threads_add_up_and_a_piece_that_fails_is_not_counted():
    with heard() as steps:
        meter = Meter("", 5000)
        map_in_threads(meter.counting(lambda size: note_share(0.3), lambda size: size), range(100))
        with pytest.raises(ZeroDivisionError), meter.piece(50):
            note_share(1 / 0)
    assert steps[""][-1].done == sum(range(100))


def test_what_is_done_between_items_is_no_part_of_their_piece():
    def items():
        for share in (0.25, 0.5):
            note_share(share)
            yield share

    with heard() as steps:
        for _ in Meter("", 100).through(items(), 100):
            note_share(0.9)
    assert [each.done for each in steps[""]] == [0, 25, 50, 100]
