import contextvars
import threading
import time

from headrace.parallel import repeating


def test_an_action_is_repeated_after_it_has_failed_and_not_after_the_block():
    calls = threading.Semaphore(0)

    def fail():
        calls.release()
        raise OSError("away")

    threads = threading.active_count()
    with repeating(0.001, fail):
        assert all(calls.acquire(timeout=30) for _ in range(3))
    assert threading.active_count() <= threads


def test_the_first_call_waits_its_turn_unless_it_is_wanted_at_once():
    setting, seen = contextvars.ContextVar("setting"), []
    setting.set("the caller's")
    with repeating(60, lambda: seen.append("too early")):
        pass
    with repeating(60, lambda: seen.append(setting.get()), at_once=True):
        pass
    assert seen == ["the caller's"]


def test_leaving_waits_for_a_call_in_progress():
    ended = []
    with repeating(60, lambda: ended.append(time.sleep(0.05)), at_once=True):
        pass
    assert ended


def test_leaving_need_not_wait_for_a_call_that_hangs():
    released, ended = threading.Event(), []
    with repeating(60, lambda: ended.append(released.wait(30)), at_once=True, wait_seconds=0):
        pass
    assert not ended
    released.set()
