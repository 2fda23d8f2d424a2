"""No value of a CSV or JSON row reaches an error's text or the log. The dead letter has it."""

import io
import json
import logging
import traceback
from dataclasses import make_dataclass
from datetime import date, time
from decimal import Decimal
from typing import Annotated, Literal

import pydantic
import pytest

from npipeline.connectors import (
    ConnectorError,
    CsvSink,
    CsvSource,
    JsonLinesSink,
    JsonLinesSource,
    JsonSource,
)

CARD = "4111111111111111"


def refuse(value):
    raise ValueError(f"{value} ({value.replace(' ', '')}) is not allowed")


def crash(value):
    raise KeyError(value)


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        *((hint, f"x{CARD}") for hint in (int, Decimal, date, time, bool, list[int], Literal["a"])),
        (dict[str, int], {CARD: "x"}),
        (Annotated[Cat | Dog, pydantic.Field(discriminator="kind")], {"kind": CARD}),
        (Annotated[str, pydantic.AfterValidator(refuse)], "Secret 4111 1111 1111 1111"),
        (Annotated[str, pydantic.AfterValidator(crash)], "Secret"),
    ],
)
@pytest.mark.parametrize("source", [CsvSource, JsonLinesSource])
def test_a_bad_value_is_only_in_the_dead_letter(source, hint, value, sift, save, caplog):
    cell = value if isinstance(value, str) else '"' + json.dumps(value).replace('"', '""') + '"'
    path = save(f"value\n{cell}" if source is CsvSource else json.dumps({"value": value}))
    with caplog.at_level(logging.DEBUG):
        _, (letter,) = sift(source(path, make_dataclass("Row", [("value", hint)])))
    told = (caplog.text + str(letter.error)).replace(str(path), "")
    assert "RowError" in told
    assert any(secret in letter.item["raw"] for secret in ("4111", "Secret"))
    assert not any(secret in told for secret in ("4111", "Secret"))


def test_the_rest_of_a_validators_message_is_kept(sift, save):
    row_type = make_dataclass("Row", [("a", Annotated[str, pydantic.AfterValidator(refuse)])])
    _, (letter,) = sift(CsvSource(save("a\nSecret\n"), row_type))
    assert "... (...) is not allowed" in str(letter.error)


Numbered = make_dataclass("Numbered", [("id", int)])


@pytest.mark.parametrize(
    ("source", "sink"),
    [
        (lambda: CsvSource(io.BytesIO(f"{CARD},x\n".encode()), Numbered), None),
        (lambda: CsvSource(io.BytesIO(f"{CARD},{CARD}\n".encode())), None),
        (lambda: JsonSource(io.BytesIO(f'["{CARD}"]'.encode())), None),
        (lambda: JsonSource(io.BytesIO(f'[{{"id": "x{CARD}"}}]'.encode()), Numbered), None),
        (lambda: JsonLinesSource(io.BytesIO(f'{{"id": {CARD}'.encode())), None),
        (lambda: [CARD], CsvSink),
        (lambda: [{int(CARD): 1}], CsvSink),
        (lambda: [{"a": [CARD, object()]}], CsvSink),
        (lambda: [{"a": CARD, "b": float("nan")}], JsonLinesSink),
        (lambda: [{"a": CARD.encode() + b"\xff"}], JsonLinesSink),
    ],
)
def test_a_failed_runs_traceback_has_no_value(source, sink, run):
    with pytest.raises(ConnectorError) as caught:
        run(source(), sink(io.BytesIO()) if sink else id)
    error, told = caught.value, ""
    while error is not None:
        told += "".join(traceback.format_exception_only(error))
        error = error.__cause__
    assert CARD not in told
