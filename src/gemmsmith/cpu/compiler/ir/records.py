"""Structures of 8-byte fields, declared once and used both by generated code and from Python."""

from __future__ import annotations

import struct
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from .text import body
from .types import F64, I64, Type
from .values import Operand, Value, coerce

_Inner = TypeVar("_Inner", bound="Record")
_REQUIRED = object()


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
    def of(cls, **values: Any) -> Contents:
        """The contents of one such structure. Every member without a declared default must be named."""
        words: list[Any] = []
        for name, member in cls.members.items():
            value = values.pop(name, member.default)
            if value is _REQUIRED:
                raise TypeError(f"{cls.__name__} lacks a value for {name}")
            words += member.encode(value)
        if values:
            raise TypeError(f"{cls.__name__} has no member {', '.join(values)}")
        return Contents(cls, words)


class Contents(NamedTuple):
    """A structure's values from Python. A word is an int, a `Table`'s list, or what a program fills in."""

    record: type[Record]
    words: list[Any]

    def value(self, name: str) -> Any:
        """The word that a field holds, or the contents of a nested structure."""
        member = self.record.members[name]
        words = self.words[member.offset // 8 : (member.offset + member.size) // 8]
        return Contents(member.record, words) if isinstance(member, Nested) else words[0]


class Field:
    size = 8
    offset = 0

    def __init__(self, type: Type = I64, default: Any = _REQUIRED) -> None:
        self.type, self.default = type, default

    def __get__(self, record: Record, owner: type) -> Value:
        return record.read(self.offset, self.type)

    def __set__(self, record: Record, value: Operand) -> None:
        (record.address + self.offset).store(coerce(value, self.type))

    def encode(self, value: Any) -> list[Any]:
        return list(struct.unpack("q", struct.pack("d", value))) if self.type is F64 else [value]


class Table(Field):
    """Any number of words or structures, which lie elsewhere in the program. Reading gives their address."""

    def __get__(self, record: Record, owner: type) -> Value:
        # The distance is kept rather than the address, so that a copy of the program stays valid.
        address: Value = record.read(self.offset, None) + record.read(self.offset, I64)
        return address

    def encode(self, value: Any) -> list[Any]:
        return [[word for item in value for word in (item.words if isinstance(item, Contents) else [item])]]


class Nested(Generic[_Inner]):
    """`count` structures in line; reading gives the first. None stands for one that no code will read."""

    offset = 0
    default = _REQUIRED

    def __init__(self, record: type[_Inner], count: int = 1) -> None:
        self.record = record
        self.size = record.size * count

    def __get__(self, record: Record, owner: type) -> _Inner:
        return self.record(record.read(self.offset, None), record.hoisted)

    def encode(self, value: Any) -> list[Any]:
        words: list[Any] = []
        for item in value if isinstance(value, list) else [value]:
            if item is not None and item.record is not self.record:
                raise TypeError(f"a {item.record.__name__} is given for a {self.record.__name__}")
            words += [0] * (self.record.size // 8) if item is None else item.words
        if len(words) * 8 != self.size:
            raise TypeError(f"{self.size // self.record.size} of {self.record.__name__} are needed")
        return words
