"""A stand-in for a model service, which the real `openai` SDK reaches through a mock transport."""

import asyncio
import json
from pathlib import Path

import httpx2
import openai

LABELS = {"invoice": "billing", "parcel": "delivery", "password": "other"}


def write_tickets(path, count):
    topics = list(LABELS)
    rows = [f"{n},Question {n} is about my {topics[n % len(topics)]}\n" for n in range(count)]
    Path(path).write_text("".join(["id,text\n", *rows]), encoding="utf-8")
    return path


class ModelService:
    """`billed` has the text of each call that was answered. `credit` limits their number."""

    def __init__(self, credit=None):
        self.credit, self.billed = credit, []

    def new_client(self, **options):
        return openai.AsyncOpenAI(
            api_key="not-a-key",
            base_url="http://127.0.0.1/v1",
            http_client=httpx2.AsyncClient(transport=httpx2.MockTransport(self.answer)),
            **options,
        )

    async def answer(self, request):
        if len(self.billed) == self.credit:
            return httpx2.Response(402, json={"error": {"message": "The account has no credit."}})
        question = json.loads(request.content)
        text = question["messages"][-1]["content"]
        self.billed.append(text)
        await asyncio.sleep(0.01)
        message = {"role": "assistant", "content": LABELS[text.split()[-1]]}
        reply = {
            "id": "reply",
            "object": "chat.completion",
            "created": 0,
            "model": question["model"],
            "choices": [{"index": 0, "finish_reason": "stop", "message": message}],
        }
        return httpx2.Response(200, json=reply)
