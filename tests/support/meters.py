"""What meters report."""

import collections
import contextlib

from headrace.meter import listening


@contextlib.contextmanager
def heard():
    """The reports of each step, by its name."""
    steps = collections.defaultdict(list)
    with listening(lambda reached: steps[reached.step].append(reached)):
        yield steps


def moves_to_its_end(reports):
    """From nothing to all, never back, and with a report between."""
    done = [each.done for each in reports]
    between = any(0 < each.done < each.total for each in reports)
    return between and done == sorted(done) and (done[0], done[-1]) == (0, reports[-1].total)
