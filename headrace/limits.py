"""The largest inputs accepted. Each is far above real use, and keeps a wrong file from using up the machine."""

MAX_RECORD_BYTES = 128 << 20
MAX_JSON_ARRAY_BYTES = 1 << 30  # such a file is parsed whole
MAX_CONVERSATION_BYTES = 16 << 20
MAX_NESTING = 64  # of a conversation's lists and objects
MAX_SHARDS = 1_000_000
MAX_METADATA_BYTES = 64 << 20
MAX_WINDOW_BYTES = 128 << 20  # what zstd or xz may need to inflate; zstd's own command stops there too
MAX_CONFIG_BYTES = 1 << 20
MAX_MODEL_FILE_BYTES = 256 << 20  # of a model's files other than its weights
# Text deflates to a third or so, and padded token ids to a twentieth.
_INFLATION_ALLOWANCE_BYTES, _MAX_INFLATION = 256 << 20, 200

TOO_INFLATED = f"inflates past the limit of {_INFLATION_ALLOWANCE_BYTES >> 20} MiB plus {_MAX_INFLATION} times its size"


def inflates_too_far(inflated_bytes: int, stored_bytes: int) -> bool:
    return inflated_bytes > _INFLATION_ALLOWANCE_BYTES + _MAX_INFLATION * stored_bytes


def record_too_large(size: int) -> str:
    return f"a record claims {size:,} bytes, over the limit of {MAX_RECORD_BYTES:,}"
