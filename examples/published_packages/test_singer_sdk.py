"""A tap that is built on the Singer SDK reads two pages, and its output goes to a file."""

import json
from contextlib import redirect_stdout

import pytest
from singer_sdk import RESTStream, Tap


class Items(RESTStream):
    name = "items"
    path = "/items"
    records_jsonpath = "$.items[*]"
    next_page_token_jsonpath = "$.next"
    schema = {"properties": {"id": {"type": "integer"}}}  # noqa: RUF012

    @property
    def url_base(self):
        return self.config["url"]

    def get_url_params(self, context, next_page_token):
        return {"page": next_page_token or 1}


class Shop(Tap):
    name = "tap-shop"

    def discover_streams(self):
        return [Items(self)]


def extract(url, path):
    with open(path, "w") as file, redirect_stdout(file):
        Shop(config={"url": url}).sync_all()


def answer(path, headers, body):
    return {"items": [{"id": 1}], "next": 2} if path.endswith("=1") else {"items": [{"id": 2}]}


@pytest.mark.explore(job=extract)
def test_every_record_is_saved_once(serve, tmp_path):
    extract(serve(answer), tmp_path / "items.jsonl")

    messages = map(json.loads, (tmp_path / "items.jsonl").read_text().splitlines())
    assert [each["record"]["id"] for each in messages if each["type"] == "RECORD"] == [1, 2]
