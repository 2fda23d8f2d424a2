"""Makes text fit for a log or a terminal: on one line, and without the rows that libraries quote.

It works on the text alone, so it imports no library, and also cleans a message that a user has
pasted into an error of their own.
"""

from __future__ import annotations

import re

_UNPRINTABLE = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u2028\u2029"  # control characters and line ends
    r"\u202a-\u202e\u2066-\u2069"  # these reorder the text that follows them
    r"\ud800-\udfff]"  # no stream can encode these
)
# A row has no end that could be told from its content, so all that follows one of these goes.
_ROW_FOLLOWS = re.compile(
    r"\[SQL: |\[parameters: "  # SQLAlchemy
    r"|\n(?:DETAIL:  ?|CONTEXT:  |QUERY:  |LINE \d+: )"  # PostgreSQL's further lines
    r"|(?:DETAIL: +)?(?:Key \(.{0,500}?\)=\(|Failing row contains)"
)
# Errors of databases also quote a value in their first line, after a colon or one of these words.
_QUOTED_VALUE = re.compile(
    r"""(?: (?<=[^']:) | (?<=\bvalue) | (?<=\bentry) | (?<=\bnear) | (?<=\bstring) )
        \s\\?["']
      | (?<=\bvalue\sis)\s\( | (?<=\bvalues)\s\(      # SQL Server, Oracle
      | (?<=\bargument\s\$\d): | (?<=\bargument\s\$\d\d): | (?<=\bargument\s\$\d\d\d):  # asyncpg
      | (?<=\bexecutemany\(\)\ssequence):
    """,
    re.VERBOSE,
)
# What follows the value in a first line, and names the place or the cause.
_AFTER_VALUE = re.compile(
    r" (?:for (?:key|column) \\?['`][\w$.`]{1,200}\\?['`]|is out of range for type [a-z ]{1,30}\b)"
)
_PYDANTIC_INPUT = re.compile(
    r", input_value=(?:.{0,200}|(?s:.{0,200}?)), input_type=[^\]\n]{1,200}\]"
    r"(?:\n +For further information visit \S+)?"
)

# HTTP clients quote the whole URL, or urllib3 its path, and keys often travel in it.
_URL_USER = re.compile(r"(?<=://)[^\s/?#'\"]{1,500}@")
_URL_QUERY = re.compile(r"((?:://|\burl: /)[^\s?#'\"]{0,2000})\?[^\s\"]*?(?='?[),.]?(?:\s|\"|$))")


def printable(text: str) -> str:
    """`text` with its control characters escaped, so that it cannot forge a line of output."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def without_rows(message: str, error_class: type) -> str:
    """An error's message, less the data that SQLAlchemy, a database, pydantic or a URL put in it."""
    cleaned = _URL_QUERY.sub(r"\1?...", _URL_USER.sub("", message))
    cleaned, inputs = _PYDANTIC_INPUT.subn("]", cleaned)
    if inputs:
        cleaned = cleaned.replace("\n  ", ": ").replace("\n", "; ")
    if row := _ROW_FOLLOWS.search(cleaned):
        cleaned = cleaned[: row.start()]
    if (row or _is_database_error(error_class)) and (value := _QUOTED_VALUE.search(cleaned)):
        places = _AFTER_VALUE.findall(cleaned, value.end())
        cleaned = f"{cleaned[: value.start()]} ...{places[-1] if places else ''}"
    return cleaned.strip()


def _is_database_error(cls: type) -> bool:
    # PEP 249 gives every driver a `DatabaseError`; SQLAlchemy and asyncpg have bases of their own.
    names = {base.__name__ for base in cls.__mro__}
    return not names.isdisjoint(("DatabaseError", "StatementError", "PostgresError", "DataError"))
