"""The learning rate of a night that continues the champion on new documents."""

from configs.run_config import RunConfig

# The optimizer's state is kept, so the warm-up can be short. A night has to end no worse than it began on every set,
# which takes a long cooldown.
_WARMUP_SHARE, _COOLDOWN_SHARE = 0.05, 0.6


def for_continuing(config: RunConfig) -> RunConfig:
    return config.replace(
        lr_schedule_type="wsd",
        learning_rate_schedule_steps=None,
        warmup_steps_fraction=_WARMUP_SHARE,
        wsd_decay_steps_fraction=_COOLDOWN_SHARE,
        learning_rate_final_fraction=0.0,
    )
