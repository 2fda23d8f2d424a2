"""Translates MongoDB's regular expressions (PCRE) to Python's, and refuses what it cannot.

Python's `re` decides whether a translation is well formed, since it refuses the additions of the
`regex` library that PCRE would read in another way. `regex` does the matching, since it can be
given a time limit.
"""

from __future__ import annotations

import functools
import re
import time
from typing import NamedTuple

import regex

from npipeline._text import brief
from npipeline.documents._errors import Refusal, Unsupported
from npipeline.documents._limits import time_left

# `regex` writes out the least number of repeats when it compiles, so `(a{999}){999}` is large.
MAX_PATTERN_SIZE = 100_000
_LONG_TEXT = 100_000
# A repeated group keeps a record of each turn, and a second's worth of those can fill a gigabyte.
_SHARE_FOR_REPEATED_GROUPS = 0.2

_FLAGS = {"i": regex.I, "m": regex.M, "s": regex.S, "x": regex.X, "u": 0}
_ESCAPE = r"\\Q.*?(?:\\E|\Z)|\\x\{[0-9a-fA-F]{1,6}\}|\\x[0-9a-fA-F]{2}|\\k<\w+>|\\."
_POSIX = r"\[:\^?[a-z]+:\]"
_SET = rf"\[\^?+\]?+(?:{_POSIX}|\\.|[^\]\\])*+\]"
_PYTHON_ONLY_FLAGS = r"\(\?[a-zA-Z]*[aLu][a-zA-Z-]*[:)]"
_REPEAT = re.compile(r"\{([0-9]+)(?:,[0-9]*)?\}")
_TOKEN = rf"{_ESCAPE}|{_SET}|\(\?<(?![=!])|{_PYTHON_ONLY_FLAGS}|{_REPEAT.pattern}|."
_TOKENS = re.compile(_TOKEN, re.DOTALL)
_VERBOSE_TOKENS = re.compile(rf"#[^\n]*|{_TOKEN}", re.DOTALL)
_SET_TOKENS = re.compile(f"{_ESCAPE}|{_POSIX}|--|.", re.DOTALL)

_HORIZONTAL = r"\t \xa0\u1680\u180e\u2000-\u200a\u202f\u205f\u3000"
_VERTICAL = r"\n-\r\x85\u2028\u2029"
_OUTSIDE_SETS = {
    r"\z": r"\Z",
    r"\Z": r"(?=\n?\Z)",
    r"\h": f"[{_HORIZONTAL}]",
    r"\H": f"[^{_HORIZONTAL}]",
    r"\v": f"[{_VERTICAL}]",
    r"\V": f"[^{_VERTICAL}]",
    r"\R": rf"(?>\r\n|[{_VERTICAL}])",
    r"\B": r"(?!(?a:\b))",
    # PCRE's classes know only ASCII, though its case folding knows more.
    **{rf"\{letter}": rf"(?a:\{letter})" for letter in "bdDsSwW"},
    "^": r"(?:\A|^(?!\Z))",  # No line starts after a final newline.
    "(?<": "(?P<",
    "{": r"\{",
}
_INSIDE_SETS = {
    r"\d": "0-9",
    r"\w": "0-9A-Za-z_",
    r"\s": r"\t-\r ",
    r"\h": _HORIZONTAL,
    r"\v": _VERTICAL,
    "[:alpha:]": "A-Za-z",
    "[:digit:]": "0-9",
    "[:alnum:]": "0-9A-Za-z",
    "[:upper:]": "A-Z",
    "[:lower:]": "a-z",
    "[:space:]": r"\t-\r ",
    "[:blank:]": r"\t ",
    "[:punct:]": r"!-/:-@\[-`{-~",
    "[:xdigit:]": "0-9A-Fa-f",
    "[:word:]": "0-9A-Za-z_",
    **{char: "\\" + char for char in "[&~|"},
}


class Pattern(NamedTuple):
    compiled: regex.Pattern[str]
    repeats_a_group: bool

    def search(self, text: str, position: int, seconds: float) -> regex.Match[str] | None:
        """Return the first match from `position` on. Raise `Unsupported` after `seconds`."""
        if self.repeats_a_group and len(text) > _LONG_TEXT:
            seconds *= _SHARE_FOR_REPEATED_GROUPS
        started = time.thread_time()
        while True:
            try:
                # Other threads wait meanwhile, or their work would count against the timeout.
                return self.compiled.search(text, position, concurrent=False, timeout=seconds)
            except TimeoutError:
                # Newer versions of `regex` go by the wall clock, which also runs while the process
                # is suspended. A search that hardly ran is tried again.
                if time.thread_time() - started > seconds / 10:
                    raise time_left().refusal() from None
            except MemoryError:
                raise Unsupported("the match needs too much memory. Simplify it.") from None


@functools.lru_cache(maxsize=64)
def compile_regex(pattern: str, options: str = "") -> Pattern:
    if not _FLAGS.keys() >= set(options):
        raise Refusal(
            "the options of a regular expression are i, m, s and x. Remove any other.",
            quote=f"They are {brief(options)}.",
        )
    _require_small(len(pattern))
    tokens = [m[0] for m in (_VERBOSE_TOKENS if "x" in options else _TOKENS).finditer(pattern)]
    try:
        translated = "".join(map(_translate, tokens))
        re.compile(translated, re.VERBOSE if "x" in options else re.NOFLAG)
        flags = regex.VERSION0 | (regex.ASCII if translated.isascii() else regex.UNICODE)
        for option in options:
            flags |= _FLAGS[option]
        repeats_a_group = _check_repeats(tokens)
        return Pattern(regex.compile(translated, flags, cache_pattern=False), repeats_a_group)
    except (re.error, regex.error, ValueError, OverflowError, RecursionError) as error:
        raise Refusal(
            "the regular expression is malformed or not supported. Rewrite it.",
            quote=f"It is {brief(pattern)}: {getattr(error, 'msg', error)}.",
        ) from None


def _check_repeats(tokens: list[str]) -> bool:
    """Refuse a pattern that its repeats make too large. Return whether it repeats a group."""
    # This has one entry for each open group.
    sizes, last_size, after_group, repeats_a_group = [0], 1, False, False
    for token in tokens:
        if token.isspace() or token.startswith("#"):
            continue  # with the option x, these may stand between a group and its repeat
        counted = _REPEAT.fullmatch(token)
        repeats_a_group |= after_group and (counted is not None or token in "*+")
        after_group = token == ")" and len(sizes) > 1
        if token.startswith("("):
            sizes.append(1)
            continue
        if counted:
            last_size *= int(counted[1])
        elif after_group:
            last_size = sizes.pop()
        else:
            last_size = len(token) if token.startswith(r"\Q") else 1
        sizes[-1] += last_size
        _require_small(sizes[-1])
    return repeats_a_group


def _require_small(size: int) -> None:
    if size > MAX_PATTERN_SIZE:
        raise Unsupported(
            "the regular expression is too large with its repeats written out; the limit is "
            f"{MAX_PATTERN_SIZE:,} characters. Lower the counts."
        )


def _translate(token: str) -> str:
    if token in _OUTSIDE_SETS:
        return _OUTSIDE_SETS[token]
    if token.startswith("#"):
        return token
    if token.startswith("(?") or token == "[" or re.fullmatch(_POSIX, token):
        raise re.error(f"cannot read {token}")
    if token.startswith(r"\k<"):
        return f"(?P={token[3:-1]})"
    if token.startswith(r"\Q"):
        return "".join(_literal(char) for char in token[2:].removesuffix(r"\E"))
    if not token.startswith("["):
        return _literal(token) if not token.isascii() and len(token) == 1 else _character(token)
    members = _SET_TOKENS.sub(_set_member, token[1:-1])
    if not members.isascii() and re.search(r"\\[DWS]", members):
        raise re.error(r"\D, \W or \S in a set with letters beyond ASCII")
    return f"(?a:[{members}])" if members.isascii() else f"[{members}]"


def _set_member(match: re.Match[str]) -> str:
    token = match[0]
    if token in _INSIDE_SETS:
        return _INSIDE_SETS[token]
    if token == "--" or token.startswith("[:"):
        raise re.error(f"cannot read {token} in a set")
    return _character(token)


def _character(token: str) -> str:
    if token in (r"\u", r"\U", r"\N", "\0"):
        raise re.error(f"cannot read {token!r}")
    if token.startswith(r"\x") and len(token) > 2:
        return _literal(chr(int(token[2:].strip("{}"), 16)))
    return r"\x1b" if token == r"\e" else token


def _literal(character: str) -> str:
    # With the option x, `regex` would pass over a space from beyond ASCII, and PCRE would not.
    return "\\" + character if character.isspace() else re.escape(character)
