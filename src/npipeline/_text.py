"""Makes text fit for a log, a terminal or a file: on one line, and without secrets or rows.

Every rule about what a message must not show is here. The rules work on the text alone, so they
import no library, and also clean a message that a user has pasted into an error of their own.
The connectors, the command and the pytest plugin import this module too.
"""

from __future__ import annotations

import inspect
import re
import reprlib
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

_UNPRINTABLE = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u2028\u2029"  # These are control characters and line ends.
    r"\u202a-\u202e\u2066-\u2069"  # these reorder the text that follows them
    r"\ud800-\udfff]"  # no stream can encode these
)
# We cannot tell where a quoted row ends, so we remove all that follows one of these markers.
_ROW_FOLLOWS = re.compile(
    r"\[SQL: |\[parameters: "  # SQLAlchemy adds these.
    r"|\n(?:DETAIL:  ?|CONTEXT:  |QUERY:  |LINE \d+: )"  # PostgreSQL adds these lines.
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
# These words follow the value in a first line. We keep them, as they name the place or the cause.
_AFTER_VALUE = re.compile(
    r" (?:for (?:key|column) \\?['`][\w$.`]{1,200}\\?['`]|is out of range for type [a-z ]{1,30}\b)"
)
_PYDANTIC_INPUT = re.compile(
    r", input_value=(?:.{0,200}|(?s:.{0,200}?)), input_type=[^\]\n]{1,200}\]"
    r"(?:\n +For further information visit \S+)?"
)

_WORD = re.compile(r"\w+")
_LONG_NUMBER = re.compile(r"\d{5}")

_URL_USER = re.compile(
    r"""(?<=\w\w:/) (/?+)                         # a path that was made from a URL has one slash
        (?: [^\s/?:\[]{0,200}+ :
            (?! \d{1,5} (?:[/?'",)]) )            # this would be a port
            [^\s@]{0,4000}+ @                     # people type / ? # and @ in a password as they are
            (?: [^\s?'"]{0,500} @ )?
          | [^\s/?\#"]{1,4000} @
        )""",
    re.VERBOSE,
)
# urllib3 quotes only the path and the query, after "url: ".
_URL_QUERY = re.compile(
    r"""( (?: \w\w:/ | \burl:\ / ) [^\s?"]{0,2000}+ \? ) (?!\.\.\.)
        (?: \\\S | [^\s"\\] )+? (?= '? [),.:;>\]]{0,3} (?:[\s"]|\\?$) )""",
    re.VERBOSE,
)
# Parameters can also stand in a relative URL, a fragment, a query with a space in it, or an ODBC
# string.
_PARAMETER = re.compile(
    r"([?&#][\w.%$\[\]~+-]{1,100}+=|;(?:password|passwd|pwd)=)[^&\s'\"\\]+", re.IGNORECASE
)
_WEB_PATH = re.compile(r"(\b(?:http|ws)s?:/[^\s?\"][^\s/?\"]*+|\burl: (?=/))([^\s?\"]*+)", re.I)
_LONG_SEGMENT = re.compile(r"[\w%][\w%.:@=~+-]{18,}[\w=-]")
_NAME_OR_NUMBER = re.compile(
    r"[A-Za-z][a-z]{1,18}(?:[A-Z][a-z]{2,18})*[0-9]{0,4}|[A-Z]{1,12}|[0-9]{1,10}|.{1,5}"
)
# redis-py quotes the failed command of a pipeline, and Redis one that it does not know.
_REDIS_COMMAND = re.compile(
    r"(?<=Command # )(\d+) \((?s:.*?)(?:\)(?= of pipeline caused error)|\Z)"
    r"|, with args beginning with: .*"
)


def printable(text: str) -> str:
    """Escape the control characters in `text`, so that it cannot forge a line of output."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def without_secrets(text: str) -> str:
    """Return `text` without the secrets of the URLs in it, and the Redis commands that it quotes.

    A URL loses its user and password. Its query becomes `...`, and so does each part of an HTTP
    path that has 20 or more characters and is not made of words, such as a webhook's token.
    """
    text = _REDIS_COMMAND.sub(r"\1", text)
    if "@" in text:
        text = _URL_USER.sub(r"\1", text)
    if "?" in text:
        text = _URL_QUERY.sub(r"\1...", text)
    text = _PARAMETER.sub(r"\1...", text)
    return _WEB_PATH.sub(lambda url: url[1] + _LONG_SEGMENT.sub(_unless_token, url[2]), text)


def _unless_token(segment: re.Match[str]) -> str:
    parts = re.findall("[A-Za-z0-9]+", unquote(segment[0]))
    return segment[0] if all(map(_NAME_OR_NUMBER.fullmatch, parts)) else "..."


def without_rows(message: str, error_class: type) -> str:
    """Return an error's message without its secrets, or the data that a database or pydantic added."""
    cleaned, inputs = _PYDANTIC_INPUT.subn("]", message)
    if inputs:
        cleaned = cleaned.replace("\n  ", ": ").replace("\n", "; ")
    if row := _ROW_FOLLOWS.search(cleaned):
        cleaned = cleaned[: row.start()]
    if (row or _is_database_error(error_class)) and (value := _QUOTED_VALUE.search(cleaned)):
        places = _AFTER_VALUE.findall(cleaned, value.end())
        cleaned = f"{cleaned[: value.start()]} ...{places[-1] if places else ''}"
    return without_secrets(cleaned).strip()


def _is_database_error(cls: type) -> bool:
    # PEP 249 gives every driver a `DatabaseError`; SQLAlchemy and asyncpg have bases of their own.
    names = {base.__name__ for base in cls.__mro__}
    return not names.isdisjoint(("DatabaseError", "StatementError", "PostgresError", "DataError"))


def without_values(message: str, data: Any) -> str:
    """Return a message about `data`, with `...` for each word that occurs in one of its values.

    Long numbers are hidden too, as the message's author may have taken the spaces out of a card number.
    """
    words, seen, pending = set(), set(), [data]
    while pending:
        value = pending.pop()
        if isinstance(value, Mapping | list | tuple | set | frozenset):
            if id(value) not in seen:
                seen.add(id(value))
                pending += value.values() if isinstance(value, Mapping) else value
        elif not isinstance(value, int) or value.bit_length() < 64:  # str() refuses a huge integer.
            words.update(_WORD.findall(str(value).casefold()))

    def shown(match: re.Match[str]) -> str:
        word = match[0]
        is_telling = len(word) > 2 or not (word.isalpha() and word.isascii())
        is_value = (is_telling and word.casefold() in words) or _LONG_NUMBER.search(word)
        return "..." if is_value else word

    return _WORD.sub(shown, message)


class _ShortRepr(reprlib.Repr):
    """Removes secrets before it cuts, because a URL that is cut in two would not be recognised."""

    def repr_str(self, x: str, level: int) -> str:
        return super().repr_str(without_secrets(x), level)

    def repr_int(self, x: int, level: int) -> str:
        return super().repr_int(x, level) if x.bit_length() < 2000 else "<int>"

    def repr_instance(self, x: Any, level: int) -> str:
        # The default repr shows an address, which differs from run to run.
        if inspect.getattr_static(type(x), "__repr__") is object.__repr__:
            return f"<{type(x).__name__}>"
        try:
            text = " ".join(without_secrets(repr(x)).split())
        except Exception:
            return f"<{type(x).__name__}>"
        half = self.maxother // 2 - 2
        return text if len(text) <= self.maxother else f"{text[:half]}...{text[-half:]}"


def brief(value: object, *, most_elements: int = 6) -> str:
    """Return a `repr` of `value` that is short enough for a message, and has no URL's secrets."""
    short = _ShortRepr()
    short.maxother = short.maxstring = 70
    short.maxdict = short.maxlist = most_elements
    return short.repr(value)


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 row" or "2,000 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def kind_of(value: object) -> str:
    """Return words such as "a str", for a message that must not show the value itself."""
    if value is None:
        return "None"
    name = type(value).__name__
    return f"{'an' if name[0].lower() in 'aeio' else 'a'} {name}"
