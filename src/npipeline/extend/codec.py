"""Encodes values as dead letters and checkpoints do, for connectors that store their own."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import npipeline._storage.codec as codec
from npipeline._errors import CodecError
from npipeline._storage.classes import KnownClasses

__all__ = ["CodecError", "decode", "digest", "encode"]


def encode(value: object) -> Any:
    """Return `value` as new data for `json.dumps`.

    Raises `CodecError`, which names the place in the value, if `decode` would not give back an
    equal value of the same type.
    """
    return codec.encode(value)


def decode(data: Any, *, types: Iterable[type] = ()) -> Any:
    """Return the value that `encode` was given. Raises `CodecError` for data that is damaged.

    Nothing is imported: each class must be in `types`, or be loaded already.
    """
    return codec.decode(data, KnownClasses(types))


def digest(value: object) -> str:
    """Return a hexadecimal SHA-256 that is the same in every process. Raises as `encode` does.

    Types count, so `1` and `1.0` differ. The order of a set or a dict does not.
    """
    return codec.digest(codec.encode(value))
