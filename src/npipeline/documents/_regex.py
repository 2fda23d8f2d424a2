"""MongoDB's regular expressions (PCRE) on Python's `re`. What has no equivalent is refused."""

from __future__ import annotations

import functools
import re

from npipeline.documents._errors import Refusal, brief

_FLAGS = {"i": re.IGNORECASE, "m": re.MULTILINE, "s": re.DOTALL, "x": re.VERBOSE, "u": re.NOFLAG}
_ESCAPE = r"\\Q.*?(?:\\E|\Z)|\\x\{[0-9a-fA-F]{1,6}\}|\\x[0-9a-fA-F]{2}|\\k<\w+>|\\."
_POSIX = r"\[:\^?[a-z]+:\]"
_SET = rf"\[\^?+\]?+(?:{_POSIX}|\\.|[^\]\\])*+\]"
_PYTHON_ONLY_FLAGS = r"\(\?[a-zA-Z]*[aLu][a-zA-Z-]*[:)]"
_TOKEN = rf"{_ESCAPE}|{_SET}|\(\?<(?![=!])|{_PYTHON_ONLY_FLAGS}|\{{,|."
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
    r"\B": r"(?!\b)",
    "^": r"(?:\A|^(?!\Z))",  # no line starts after a final newline
    "(?<": "(?P<",
    "{,": r"\{,",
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


@functools.lru_cache(maxsize=256)
def compile_regex(pattern: str, options: str = "") -> re.Pattern[str]:
    flags = re.ASCII  # PCRE's \w, \d, \s and \b know only ASCII, though its case folding knows more
    for option in options:
        if option not in _FLAGS:
            raise Refusal(f"{option!r} is not an option of a regular expression. Use i, m, s or x.")
        flags |= _FLAGS[option]
    try:
        tokens = _VERBOSE_TOKENS if "x" in options else _TOKENS
        return re.compile(tokens.sub(_translate, pattern), flags)
    except (re.error, ValueError, OverflowError, RecursionError) as error:
        raise Refusal(
            f"the regular expression {brief(pattern)} is malformed or not supported "
            f"({getattr(error, 'msg', error)}). Rewrite it."
        ) from None


def _translate(match: re.Match[str]) -> str:
    token = match[0]
    if token in _OUTSIDE_SETS:
        return _OUTSIDE_SETS[token]
    if token.startswith("#"):
        return token
    if token.startswith("(?") or token == "[" or re.fullmatch(_POSIX, token):
        raise re.error(f"cannot read {token}")
    if token.startswith(r"\k<"):
        return f"(?P={token[3:-1]})"
    if token.startswith(r"\Q"):
        return "".join(_folded(re.escape(char)) for char in token[2:].removesuffix(r"\E"))
    if not token.startswith("["):
        return _folded(_character(token))
    members = _SET_TOKENS.sub(_set_member, token[1:-1])
    if not members.isascii() and re.search(r"\\[DWS]", members):
        raise re.error(r"\D, \W or \S in a set with letters beyond ASCII")
    return _folded(f"[{members}]")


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
        return re.escape(chr(int(token[2:].strip("{}"), 16)))
    return r"\x1b" if token == r"\e" else token


def _folded(piece: str) -> str:
    return piece if piece.isascii() else f"(?u:{piece})"
