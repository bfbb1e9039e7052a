"""Replays one seed, and prints what happened: python -m tests.support.simulation LAUNCHER SEED"""

import sys

from tests.support.offline import stay_offline

stay_offline()

from tests.support.simulation.faults import simulate  # noqa: E402

print(dict(simulate(sys.argv[1], int(sys.argv[2]), show=print)))
