"""Commands about settings."""

from flows.cli.output import Output, Settings, load_config


def config(*settings: Settings) -> Output:
    """Print the resolved settings, as a file that can be given as CONFIG."""
    resolved = load_config(settings)
    return Output(resolved.model_dump(mode="json"), resolved.to_yaml().rstrip())


def migrate(file: str, /) -> Output:
    """Print a MaxText or TFDS config as a Grain one, and list what does not carry over.

    Args:
        file: A YAML file. Its `base_config` is followed.
    """
    from configs import migration

    migrated = migration.migrate(file)
    return Output(migrated._asdict(), migrated.to_yaml().rstrip())
