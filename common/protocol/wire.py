"""Protocol types to and from Flower's records: JSON for the fields, with arrays set beside it."""

import dataclasses
import json
from typing import Any, get_args

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.common.serde import recorddict_from_proto, recorddict_to_proto
from flwr.proto import recorddict_pb2

from cxrfed.common.protocol.messages import VERSION, Evaluate, Reply, Request, Train
from cxrfed.common.storage import type_adapter

MESSAGE_TYPES: dict[type, str] = dict.fromkeys(get_args(Request), "query") | {Train: "train", Evaluate: "evaluate"}
_MAX_FIELD_BYTES = 512 * 1024
_ARRAY = "\0array"  # no site or class can have this name


class Unreadable(Exception):
    """Not a message of this protocol. It quotes nothing of the message, whose sender is not trusted."""


def encode(payload: Any) -> RecordDict:
    arrays = ArrayRecord()

    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            key = str(len(arrays))
            arrays[key] = Array(value)
            return {_ARRAY: key}
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}

    fields = json.dumps(payload, default=plain)
    header = ConfigRecord({"version": VERSION, "kind": type(payload).__name__, "fields": fields})
    return RecordDict({"header": header, "arrays": arrays})


def kind_of(message: Message) -> str:
    """The name of the protocol type that a message claims to hold."""
    header: Any = message.content.config_records.get("header", {}) if message.has_content() else {}
    names = [kind.__name__ for kind in get_args(Request | Reply)]
    return str(header["kind"]) if header.get("kind") in names else "unknown"


def decode(content: RecordDict, kinds: Any) -> Any:
    """Read a message as one of the types in the union `kinds`."""

    def with_arrays(value: dict[str, Any]) -> Any:
        return content.array_records["arrays"][value[_ARRAY]].numpy() if _ARRAY in value else value

    try:
        header = content.config_records["header"]
        kind = {kind.__name__: kind for kind in get_args(kinds)}[header["kind"]]
        fields = str(header["fields"])
        if header["version"] != VERSION or len(fields) > _MAX_FIELD_BYTES:
            raise Unreadable
        return type_adapter(kind).validate_python(json.loads(fields, object_hook=with_arrays))
    except Exception as error:
        raise Unreadable from error


def to_bytes(payload: Any) -> bytes:
    return recorddict_to_proto(encode(payload)).SerializeToString(deterministic=True)


def from_bytes(content: bytes, kinds: Any) -> Any:
    return decode(recorddict_from_proto(recorddict_pb2.RecordDict.FromString(content)), kinds)
