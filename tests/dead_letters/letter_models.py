"""The classes that version-1.jsonl names. Their names and fields must not change."""

import enum
from dataclasses import dataclass, field
from decimal import Decimal
from typing import NamedTuple

import attrs
import pydantic


class Status(enum.StrEnum):
    OPEN = "open"


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Point(NamedTuple):
    x: int
    y: int = 0


@dataclass(frozen=True, slots=True)
class Order:
    id: str
    total: Decimal
    tags: list = field(default_factory=list)


@dataclass
class Price:
    cents: int
    note: str = field(init=False, compare=False, repr=False)

    def __post_init__(self):
        self.cents *= 100
        self.currency = "EUR"


@attrs.frozen
class Customer:
    _name: str
    visits: list = attrs.Factory(list)
    level: int = 1


class Address(pydantic.BaseModel, extra="allow"):
    post_code: str = pydantic.Field(alias="postCode")
    country: str = "NL"
    _checked: bool = False
