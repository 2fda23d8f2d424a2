import pytest

from npipeline.extend import describe_error


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        (
            "'401' for url 'https://ada:secret@api.example/v1?key=secret&q=it's'\nMore",
            r"'401' for url 'https://api.example/v1?...'\nMore",
        ),
        ("Not Found for url: http://h/a?token=secret", "Not Found for url: http://h/a?..."),
        (
            "exceeded with url: /a?token=secret (Caused by X)",
            "exceeded with url: /a?... (Caused by X)",
        ),
        ("404, url='http://h/a?token=secret'", "404, url='http://h/a?...'"),
        ("Is http://h/a up? Ask ada@example.org", "Is http://h/a up? Ask ada@example.org"),
    ],
)
def test_a_urls_user_and_query_are_not_shown(message, shown):
    assert describe_error(OSError(message)) == f"OSError: {shown}"
