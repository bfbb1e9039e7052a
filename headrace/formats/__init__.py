"""TFRecord, ArrayRecord and Parquet behind one interface."""

from headrace.formats.interface import FileFormat, RecordFormat


def format_for(name: FileFormat) -> RecordFormat:
    # Imported on demand: pyarrow alone would add a fifth of a second to every TFRecord run.
    if name == "parquet":
        from headrace.formats.parquet import Parquet

        return Parquet()
    if name == "arrayrecord":
        from headrace.formats.arrayrecord import ArrayRecord

        return ArrayRecord()
    from headrace.formats.tfrecord import TFRecord

    return TFRecord()
