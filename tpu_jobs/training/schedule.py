"""The learning rate. Computed on the host, so that a change of schedule needs no new compilation."""

import math

from configs.groups import TrainingOptions


def learning_rate(options: TrainingOptions, schedule_steps: int, step: int) -> float:
    warmup = int(options.warmup_steps_fraction * schedule_steps)
    if step < warmup:
        return options.learning_rate * (step + 1) / warmup
    if options.lr_schedule_type == "cosine":
        left = (1 + math.cos(math.pi * min((step - warmup) / max(schedule_steps - 1 - warmup, 1), 1))) / 2
    else:
        decay = min(int(options.wsd_decay_steps_fraction * schedule_steps), schedule_steps - warmup)
        left = min(max(schedule_steps - 1 - step, 0) / decay, 1) if decay else 1.0
    final = options.learning_rate_final_fraction
    return options.learning_rate * (final + (1 - final) * left)
