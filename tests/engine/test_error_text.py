"""What a message shows of an error: its members, but no row and no forged line."""

import dataclasses
import logging

import pydantic
import pytest
import sqlalchemy
from engine_kit import Flaky, failure, line, on, output, problems, run, step

from npipeline import CancellationToken, PipelineValidationError
from npipeline.extend import describe_error

CARD = "4111111111111111"
DatabaseError = type("DatabaseError", (Exception,), {})


@dataclasses.dataclass(frozen=True)
class Declined(Exception):
    code: int


class Unspeakable(Exception):
    def __str__(self):
        raise RuntimeError


def test_a_group_shows_the_distinct_errors_in_it():
    inner = ExceptionGroup("inner", [KeyError("a"), Unspeakable(), KeyError("a")])

    text = describe_error(ExceptionGroup("outer", [OSError("down"), inner]))

    assert text == (
        "ExceptionGroup: outer (2 sub-exceptions) [OSError: down; KeyError: 'a'; Unspeakable]"
    )


def test_a_big_or_deep_group_stays_short():
    group = ExceptionGroup("many", [ValueError(number) for number in range(2000)])
    for _ in range(2000):
        group = ExceptionGroup("around", [group])

    assert describe_error(group).endswith("ValueError: 4; and 1,995 more]")


@pytest.mark.parametrize(
    ("character", "shown"),
    [
        *[("\n", r"\n"), ("\r", r"\r"), ("\x1b", r"\x1b"), ("\x85", r"\x85"), ("é", "é")],
        *[("\u2028", r"\u2028"), ("\u202e", r"\u202e"), ("\udc80", r"\udc80")],
    ],
    ids=ascii,
)
def test_control_characters_are_escaped(character, shown):
    assert describe_error(ValueError(f"a{character}b")) == f"ValueError: a{shown}b"


def test_neither_a_name_nor_an_error_forges_a_line(caplog):
    forged = "x\nERROR forged"
    skipping = step(Flaky(ValueError(forged)), forged, policy=on(ValueError).skip().build())

    def broken(builder, context):
        builder.add_composite(lambda builder, context: int(forged, 2), forged)
        builder.connect(*[builder.add_route(f"{forged}!")] * 2)

    with caplog.at_level(logging.DEBUG):
        output([1], skipping)
    failed = failure(line([1], step(Flaky(ValueError(forged)), forged)))
    with pytest.raises(PipelineValidationError) as refused:
        run(broken)

    for text in (caplog.text, str(failed), str(refused.value)):
        assert "ERROR forged" in text
        assert "\nERROR forged" not in text


def test_sqlalchemy_shows_no_statement_or_parameter():
    engine = sqlalchemy.create_engine("sqlite://")
    with engine.connect() as connection:
        connection.exec_driver_sql("create table cards (number text primary key)")
        with pytest.raises(sqlalchemy.exc.IntegrityError) as caught:
            connection.exec_driver_sql("insert into cards values (?)", [(CARD,), (CARD,)])
    engine.dispose()

    expected = "(sqlite3.IntegrityError) UNIQUE constraint failed: cards.number"
    assert CARD in str(caught.value)
    assert describe_error(caught.value) == f"IntegrityError: {expected}"
    assert describe_error(OSError(f"saving: {caught.value}")) == f"OSError: saving: {expected}"


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        (f'violates "pk"\nDETAIL:  Key (a, b)=(1, {CARD}) already exists.', 'violates "pk"'),
        (f'null in column "a"\nDETAIL:  Failing row contains (x)\n{CARD}).', 'null in column "a"'),
        (f"{{'C': '23505', 'D': 'Key (a)=({CARD}) already exists.'}}", "{'C': '23505', 'D': '"),
        (f"no such type\nLINE 1: INSERT INTO t VALUES ('{CARD}')\n    ^", "no such type"),
        (f'missing data\nCONTEXT:  COPY t, line 1: "{CARD}"', "missing data"),
        (
            f'invalid input syntax for type date: "a" {CARD}"',
            "invalid input syntax for type date: ...",
        ),
        (
            f'value "{CARD}" is out of range for type integer',
            "value ... is out of range for type integer",
        ),
        (f"Duplicate entry '{CARD}' for key 'PRIMARY'", "Duplicate entry ... for key 'PRIMARY'"),
        (
            f"Incorrect date value: '{CARD}' for column `a`.`b`.`c` at row 1",
            "Incorrect date value: ... for column `a`.`b`.`c`",
        ),
        (
            f"invalid input for query argument $1: {CARD} (too big)",
            "invalid input for query argument $1 ...",
        ),
        ('relation "cards" does not exist', 'relation "cards" does not exist'),
    ],
)
def test_a_database_shows_its_reason_but_no_value(message, shown):
    assert describe_error(DatabaseError(message)) == f"DatabaseError: {shown}"


def test_a_value_that_the_user_quoted_stays():
    assert describe_error(ValueError("bad value: 'x'")) == "ValueError: bad value: 'x'"


def test_pydantic_shows_fields_and_reasons_but_no_input():
    class Payment(pydantic.BaseModel):
        amount: int
        currency: str

    with pytest.raises(pydantic.ValidationError) as caught:
        Payment.model_validate({"amount": [f"input_type=x] {CARD}"]})

    assert CARD in str(caught.value)
    assert describe_error(caught.value) == (
        "ValidationError: 2 validation errors for Payment; amount: Input should be a valid integer "
        "[type=int_type]; currency: Field required [type=missing]"
    )


def test_an_error_whose_str_raises_reaches_its_policy():
    retry = on(Unspeakable).retry(1).build()

    assert output([1], step(Flaky(Unspeakable()), policy=retry)) == [1]


@pytest.mark.parametrize("error", [Declined(402), Unspeakable()], ids=lambda e: type(e).__name__)
def test_an_awkward_error_in_a_definition_is_reported(error):
    def define(builder, context):
        raise error

    [problem] = problems(define)

    assert f"building it raised {type(error).__name__}" in problem


def test_a_frozen_error_passes_through_a_listening_block():
    with pytest.raises(Declined), CancellationToken().listening(print):
        raise Declined(402)
