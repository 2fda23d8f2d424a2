"""What some cells of a CSV column say about the others: the order of dates, and the currency."""

from dataclasses import dataclass
from datetime import date
from decimal import Decimal

import pytest

from npipeline import PipelineContext
from npipeline.connectors import CsvSource, RecordTooLargeError

ISO = "2026-01-01"


@dataclass
class Stay:
    start: date
    end: date | None = None


@dataclass
class Sale:
    price: Decimal
    fee: int | None = None


@pytest.fixture
def column(sift, save):
    """The values of a file with one column, and the error of each bad line."""

    def column(row_type, *cells):
        name = next(iter(row_type.__annotations__))
        path = save(f"id,{name}\n" + "".join(f'1,"{cell}"\n' for cell in cells))
        rows, letters = sift(CsvSource(path, row_type))
        errors = {letter.item["line"]: str(letter.error) for letter in letters}
        return [getattr(row, name) for row in rows], errors

    return column


@pytest.mark.parametrize(("proof", "day"), [("15/04/2026", (4, 2)), ("4/15/2026", (2, 4))])
def test_a_date_settles_the_order_before_and_after_it(proof, day, column):
    days, errors = column(Stay, "02/04/2026", proof, *[ISO] * 1100, "2/4/2026")
    assert (days[0], days[-1], errors) == (date(2026, *day), date(2026, *day), {})


@pytest.mark.parametrize(("row", "is_settled"), [(1000, True), (1001, False)])
@pytest.mark.parametrize("ambiguous_first", [True, False])
def test_only_the_first_thousand_rows_settle_it(row, is_settled, ambiguous_first, column):
    first = "02/04/2026" if ambiguous_first else ISO
    _, errors = column(Stay, first, *[ISO] * (row - 2), "15/04/2026", "03/04/2026")
    assert (row + 2 not in errors) == is_settled


@pytest.mark.parametrize("other", ["15.04.2026", "31/04/2026", "04/04/2026", "15 Apr 2026"])
def test_another_spelling_or_no_date_settles_nothing(other, column):
    _, errors = column(Stay, "02/04/2026", other)
    assert "ambiguous" in errors[2]


def test_another_column_settles_nothing(sift, save):
    _, (letter,) = sift(CsvSource(save("start,end\n15/04/2026,02/05/2026\n"), Stay))
    assert "column 'end': the date is ambiguous" in str(letter.error)


def test_a_column_with_both_orders_stays_ambiguous(column):
    days, errors = column(Stay, "02/04/2026", "15/04/2026", "04/16/2026", "17/04/2026")
    assert [day.day for day in days] == [15, 16, 17]
    assert "both orders" in errors[2]


def test_a_later_date_in_the_other_order_is_a_bad_row(column):
    _, errors = column(Stay, "15/04/2026", *[ISO] * 999, "04/16/2026")
    assert "month first, unlike the first rows" in errors[1002]


def test_looking_ahead_gives_the_rows_before_an_error_first(save):
    path = save("start\n02/04/2026\n15/04/2026\n" + "x" * 200)
    rows = CsvSource(path, Stay, max_record_size=100).open_stream(PipelineContext())
    assert [next(rows).start.day, next(rows).start.day] == [2, 15]
    with pytest.raises(RecordTooLargeError, match="line 4"):
        next(rows)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("$1,204.50", "1204.50"),
        ("-$5.00", "-5.00"),
        ("$-5", "-5"),
        ("£ 7", "7"),
        ("1.204,50\u00a0€", "1204.50"),
        ("\u22123,5€", "-3.5"),
        ("R$ 9,90", "9.90"),
        ("12 zł", "12"),
    ],
)
def test_a_number_may_carry_a_currency_sign(text, value, column):
    prices, errors = column(Sale, text)
    assert (list(map(str, prices)), errors) == ([value], {})


@pytest.mark.parametrize("text", ["$", "$5$", "$5€", "-$-5", "5%", "5 M€", "5 kg", "#5", "$nan"])
def test_other_signs_and_units_are_no_currency(text, column):
    assert "not a number" in column(Sale, text)[1][2]


def test_a_price_with_three_digits_after_a_point_needs_proof(column):
    assert "ambiguous" in column(Sale, "1.234 €")[1][2]
    assert column(Sale, "$1.234", "$2.50") == ([Decimal("1.234"), Decimal("2.50")], {})


def test_a_second_currency_in_a_column_is_a_bad_row(sift, save):
    rows, letters = sift(CsvSource(save("price,fee\n$1,2€\n3,€4\n€5,6\n7$,8\nC$9,1\n"), Sale))
    assert rows == [Sale(1, 2), Sale(3, 4), Sale(7, 8)]
    assert [letter.item["line"] for letter in letters] == [4, 6]
    assert "column 'price': the currency is €, but earlier rows" in str(letters[0].error)
