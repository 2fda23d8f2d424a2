"""Keeps text from running as a formula in a spreadsheet, in a way that can be undone."""

from __future__ import annotations

import re

# Leading apostrophes count, so that text which looks escaped is escaped again and reads back.
_FORMULA = re.compile(r"'*(?:[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20])")
_NUMBER = re.compile(r"[+-][.,]?[0-9][0-9.,]*(?:[eE][+-]?[0-9]+)?")


def escape(text: str) -> str:
    return "'" + text if _is_formula(text) else text


def unescape(text: str) -> str:
    return text[1:] if text.startswith("'") and _is_formula(text[1:]) else text


def _is_formula(text: str) -> bool:
    return _FORMULA.match(text) is not None and _NUMBER.fullmatch(text) is None
