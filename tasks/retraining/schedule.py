"""The learning rate of a night that continues the champion on new documents."""

from configs.run_config import RunConfig

# A night is short, and has to end no worse than it began. So it warms up again only part of the way, and spends
# most of its steps cooling down.
_PEAK_SHARE, _WARMUP_SHARE, _COOLDOWN_SHARE = 0.5, 0.1, 0.7


def for_continuing(config: RunConfig) -> RunConfig:
    return config.replace(
        learning_rate=config.training.learning_rate * _PEAK_SHARE,
        lr_schedule_type="wsd",
        learning_rate_schedule_steps=None,
        warmup_steps_fraction=_WARMUP_SHARE,
        wsd_decay_steps_fraction=_COOLDOWN_SHARE,
        learning_rate_final_fraction=0.0,
    )
