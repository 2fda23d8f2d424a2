"""Nothing that the command prints holds a secret of a URL."""

import json
from pathlib import Path

import pytest

TOKEN = "Xq7Lm2Rv9Tz4Kb8Wn3Yc6Hd1"
URL = f"https://ada:hunter2@api.example/{TOKEN}?key=hunter2"
LEAKY = f"""
from npipeline import JsonLinesDeadLetterSink, ResiliencePolicyBuilder

def call(item):
    error = ExceptionGroup("calls", [ValueError("{URL}")])
    error.add_note("While calling {URL}\\nfor an order")
    raise RuntimeError("{URL}") from error

def fails(builder, context):
    builder.connect(builder.add_source([1]), builder.add_sink(call))

def invalid(builder, context):
    call(1)

def rejects(builder, context):
    policy = ResiliencePolicyBuilder().on_any().dead_letter().build()
    builder.set_dead_letter_sink(JsonLinesDeadLetterSink("letters.jsonl"))
    builder.connect(builder.add_source([1]), builder.add_sink(call, policy=policy))
"""


def assert_clean(text):
    assert "https://api.example/...?..." in text
    assert "hunter2" not in text
    assert TOKEN not in text


@pytest.mark.parametrize("option", ["", "--verbose", "--json"])
@pytest.mark.parametrize(
    "target", ["leaky.py:fails", "leaky.py:invalid", "leaky.py:rejects", "unimportable.py:fails"]
)
def test_a_run(npipeline, target, option):
    Path("leaky.py").write_text(LEAKY)
    Path("unimportable.py").write_text(f"{LEAKY}\ncall(1)")
    assert_clean(npipeline(f"run {target} {option}").output)


@pytest.mark.parametrize("option", ["", "--json"])
def test_dead_letters_that_were_stored_with_the_secret(npipeline, option):
    Path("leaky.py").write_text(LEAKY)
    npipeline("run leaky.py:rejects")
    letter = json.loads(Path("letters.jsonl").read_text())
    letter["error"]["message"] = f"Server error for url '{URL}'"  # as 0.2.0 stored it
    Path("letters.jsonl").write_text(json.dumps(letter) + "\n")

    assert_clean(npipeline(f"dead-letters show letters.jsonl {option}").output)
