"""The length and the learning rate of a night that continues the champion on new documents."""

import math

from configs.run_config import RunConfig
from tasks.retraining.plan import Selection

# The optimizer's state is kept, so the warm-up can be short. A night has to end no worse than it began on every set,
# which takes a long cooldown.
_WARMUP_SHARE, _COOLDOWN_SHARE = 0.05, 0.6
# A shorter night cannot settle again after steps at the full rate, and would end worse than it began.
_BATCHES_FOR_THE_FULL_RATE = 50


def for_continuing(config: RunConfig, selection: Selection) -> RunConfig:
    options, batches = config.training, selection.batches or math.inf
    config = config.replace(
        learning_rate=options.peak_rate * min(batches / _BATCHES_FOR_THE_FULL_RATE, 1),
        lr_schedule_type="wsd",
        learning_rate_schedule_steps=None,
        warmup_steps_fraction=_WARMUP_SHARE,
        min_warmup_steps=0,
        wsd_decay_steps_fraction=_COOLDOWN_SHARE,
        learning_rate_final_fraction=0.0,
    )
    if options.steps and selection.leaves_some_out:  # nothing is repeated while other documents wait
        return config.replace(num_epoch=1)
    return config
