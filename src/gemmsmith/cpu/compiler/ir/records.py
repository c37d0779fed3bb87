"""Structures of 8-byte fields, declared once and used both by generated code and from Python."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from typing import Any, ClassVar, Generic, TypeVar

from .text import body
from .types import F64, I64, Type
from .values import Operand, Value, coerce

_Inner = TypeVar("_Inner", bound="Record")


class Record:
    """A structure at an address. Reading or assigning a field emits a load or a store."""

    size: ClassVar[int] = 0
    members: ClassVar[dict[str, Field | Nested[Any]]] = {}
    fixed: ClassVar[bool] = False  # generated code never writes it

    def __init__(self, address: Value, hoisted: bool = False) -> None:
        """A `hoisted` record, which the function must not change, is read once on entry."""
        self.address = address
        self.hoisted = hoisted

    def read(self, offset: int, type: Type | None) -> Value:
        """The value at `offset`, or with no type its address."""

        def emit() -> Value:
            address: Value = self.address + offset
            return address if type is None else address.load(type, fixed=self.fixed)

        if not self.hoisted:
            return emit()
        text, key = body(), (self.address.name, offset, type.text if type else "")
        if key not in text.hoisted:
            with text.at_entry():
                text.hoisted[key] = emit()
        value: Value = text.hoisted[key]
        return value

    def __init_subclass__(cls) -> None:
        cls.members = {
            name: member for name, member in vars(cls).items() if isinstance(member, Field | Nested)
        }
        cls.size = 0
        for member in cls.members.values():
            member.offset = cls.size
            cls.size += member.size

    def address_of(self, name: str) -> Value:
        address: Value = self.address + self.members[name].offset
        return address

    @classmethod
    def encode(cls, values: Mapping[str, Any]) -> bytearray:
        """The structure's bytes; fields that are not named are zero."""
        data = bytearray(cls.size)
        cls._encode_into(data, 0, values)
        return data

    @classmethod
    def _encode_into(cls, data: bytearray, start: int, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            member = cls.members[name]
            if isinstance(member, Field):
                struct.pack_into("d" if member.type is F64 else "q", data, start + member.offset, value)
            else:
                for index, item in enumerate(value if isinstance(value, list) else [value]):
                    member.record._encode_into(data, start + member.offset + index * member.record.size, item)


class Field:
    size = 8
    offset = 0

    def __init__(self, type: Type = I64) -> None:
        self.type = type

    def __get__(self, record: Record, owner: type) -> Value:
        return record.read(self.offset, self.type)

    def __set__(self, record: Record, value: Operand) -> None:
        (record.address + self.offset).store(coerce(value, self.type))


class Nested(Generic[_Inner]):
    """`count` structures in line; reading gives the first."""

    offset = 0

    def __init__(self, record: type[_Inner], count: int = 1) -> None:
        self.record = record
        self.size = record.size * count

    def __get__(self, record: Record, owner: type) -> _Inner:
        return self.record(record.read(self.offset, None), record.hoisted)
