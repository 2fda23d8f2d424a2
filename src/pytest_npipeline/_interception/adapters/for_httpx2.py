"""Watches httpx2, which the OpenAI and Anthropic SDKs use. It has the same interface as httpx."""

from functools import partial

from pytest_npipeline._interception.adapters import for_httpx

patches = partial(for_httpx.patches, "httpx2")
