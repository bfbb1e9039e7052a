"""The `tf.train.Example` and `SequenceExample` messages, declared here so that TensorFlow is not imported."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto

Schema = dict[str, dict[int, str]]


def declare(package: str, schema: Schema) -> dict[str, Any]:
    """Message classes from `{message: {number: "[repeated|oneof|map] type name"}}`; a map's keys are strings."""
    file = descriptor_pb2.FileDescriptorProto(name=f"{package}.proto", package=package, syntax="proto3")

    def add_field(message: Any, number: int, kind: str, name: str) -> Any:
        if kind[0].isupper():
            return message.field.add(name=name, number=number, type=_Field.TYPE_MESSAGE, type_name=f".{package}.{kind}")
        return message.field.add(name=name, number=number, type=getattr(_Field, f"TYPE_{kind.upper()}"))

    for message_name, fields in schema.items():
        message = file.message_type.add(name=message_name)
        for number, declaration in fields.items():
            *label, kind, name = declaration.split()
            if label == ["map"]:
                entry = message.nested_type.add(name=name.title().replace("_", "") + "Entry")
                entry.options.map_entry = True
                add_field(entry, 1, "string", "key")
                add_field(entry, 2, kind, "value")
                kind = f"{message_name}.{entry.name}"
            field = add_field(message, number, kind, name)
            if label == ["oneof"]:
                if not message.oneof_decl:
                    message.oneof_decl.add(name="kind")
                field.oneof_index = 0
            elif label:
                field.label = _Field.LABEL_REPEATED
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"{package}.{name}")) for name in schema}


_SCHEMA: Schema = {
    "BytesList": {1: "repeated bytes value"},
    "FloatList": {1: "repeated float value"},
    "Int64List": {1: "repeated int64 value"},
    "Feature": {1: "oneof BytesList bytes_list", 2: "oneof FloatList float_list", 3: "oneof Int64List int64_list"},
    "Features": {1: "map Feature feature"},
    "FeatureList": {1: "repeated Feature feature"},
    "FeatureLists": {1: "map FeatureList feature_list"},
    "Example": {1: "Features features"},
    "SequenceExample": {1: "Features context", 2: "FeatureLists feature_lists"},
    # Views that leave each feature unparsed, as TensorFlow's parser leaves those that nobody asked for.
    "ShallowFeatures": {1: "map bytes feature"},
    "ShallowExample": {1: "ShallowFeatures features"},
    "JoinedExamples": {1: "repeated ShallowFeatures features"},  # what Examples written one after another parse as
}
_MESSAGES = declare("headrace", _SCHEMA)
Example: Any = _MESSAGES["Example"]
SequenceExample: Any = _MESSAGES["SequenceExample"]
Feature: Any = _MESSAGES["Feature"]
Int64List: Any = _MESSAGES["Int64List"]
ShallowExample: Any = _MESSAGES["ShallowExample"]
JoinedExamples: Any = _MESSAGES["JoinedExamples"]
