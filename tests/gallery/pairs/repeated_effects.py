"""Something that must happen once happens twice."""

import asyncio
import json
from uuid import uuid4

import httpx
import pytest
import requests
from gallery_kit import RETRY, RETRY_HTTP, for_each, http_client, retry_on
from requests.adapters import HTTPAdapter, Retry


class Gateway:
    """An HTTP handler that charges once for each idempotency key."""

    def __init__(self):
        self.charges = {}

    def __call__(self, request):
        key = request.headers.get("Idempotency-Key") or uuid4()
        self.charges.setdefault(key, json.loads(request.content)["order"])
        return httpx.Response(201)

    @property
    def charged(self):
        return sorted(self.charges.values())


@pytest.fixture
def gateway():
    return Gateway()


@pytest.mark.explore
def test_a_retry_with_no_key(pipeline_harness, gateway, fixed):
    """The charge goes through, its reply is lost, and the retry charges again."""
    client = http_client(gateway)

    def charge(order):
        headers = {"Idempotency-Key": f"order-{order}"} if fixed else {}
        client.post("/charges", json={"order": order}, headers=headers).raise_for_status()

    pipeline_harness(for_each([1, 2], charge, policy=RETRY_HTTP)).run().should_be_successful()
    assert gateway.charged == [1, 2]


@pytest.mark.explore
async def test_a_new_key_for_each_attempt(pipeline_harness, gateway, fixed):
    """The key is made inside the retried code, so the gateway never sees it twice."""
    async with http_client(gateway, httpx.AsyncClient) as client:

        async def charge(order):
            headers = {"Idempotency-Key": f"order-{order}" if fixed else str(uuid4())}
            reply = await client.post("/charges", json={"order": order}, headers=headers)
            reply.raise_for_status()

        result = await pipeline_harness(for_each([1, 2], charge, policy=RETRY_HTTP)).run_async()
    assert result.success
    assert gateway.charged == [1, 2]


@pytest.mark.explore
def test_a_new_key_for_each_run(pipeline_harness, gateway, fixed):
    """The key holds over retries, but running the job again makes other keys."""
    client = http_client(gateway)

    def billing(builder, context):
        batch = "march" if fixed else uuid4().hex

        def charge(order):
            headers = {"Idempotency-Key": f"{batch}-{order}"}
            client.post("/charges", json={"order": order}, headers=headers).raise_for_status()

        builder.connect(builder.add_source([1, 2]), builder.add_sink(charge, policy=RETRY_HTTP))

    pipeline_harness(billing).run().should_be_successful()
    assert gateway.charged == [1, 2]


@pytest.mark.explore(crashes=False, rerun=False)
def test_the_http_library_retries_a_post(pipeline_harness, server, fixed):
    """The pipeline has no retry, but its session was told to retry every method."""
    with requests.Session() as session:
        session.trust_env = False
        session.mount("http://", HTTPAdapter(max_retries=Retry(total=2, allowed_methods=None)))

        def text(phone):
            headers = {"Idempotency-Key": phone} if fixed else {}
            session.post(server.url, data=phone, headers=headers, timeout=5).raise_for_status()

        pipeline_harness(for_each(["555-01", "555-02"], text)).run().should_be_successful()
    assert sorted(server.received.values()) == ["555-01", "555-02"]


class Bank:
    def __init__(self):
        self.transfers = {}

    async def transfer(self, payee, reference=None):
        await asyncio.sleep(0.1)
        self.transfers[reference or uuid4()] = payee


@pytest.mark.explore(crashes=False, rerun=False)
def test_a_timeout_cancels_a_request_that_took_effect(pipeline_harness, fixed):
    """A timeout is taken to mean that nothing was paid."""
    bank = Bank()

    async def pay(payee):
        await bank.transfer(payee, reference=f"wage-{payee}" if fixed else None)

    payroll = for_each(["ann", "bob"], pay, timeout=5, policy=retry_on(TimeoutError))
    harness = pipeline_harness(payroll).with_dependency(bank, errors=[ConnectionRefusedError])
    harness.run().should_be_successful()
    assert sorted(bank.transfers.values()) == ["ann", "bob"]


@pytest.mark.explore
def test_a_retried_create_meets_its_own_first_attempt(pipeline_harness, fixed):
    """The second POST is answered with 409, which the job takes for a failure."""
    users = set()

    def directory(request):
        if request.content in users:
            return httpx.Response(409)
        users.add(request.content)
        return httpx.Response(201)

    client = http_client(directory)

    def create(name):
        reply = client.post("/users", content=name)
        if not (fixed and reply.status_code == 409):
            reply.raise_for_status()

    job = for_each(["ann", "bob"], create, policy=retry_on(httpx.TransportError))
    pipeline_harness(job).run().should_be_successful()
    assert users == {b"ann", b"bob"}


class Inbox:
    def __init__(self):
        self.messages = []

    def send(self, message):
        self.messages.append(message)


class AuditLog:
    def record(self, event):
        pass


@pytest.mark.explore(rerun=False)
def test_two_effects_in_one_retried_node(pipeline_harness, fixed):
    """The audit write fails, and its retry sends the mail again."""
    inbox, audit = Inbox(), AuditLog()

    def send(user):
        inbox.send(user)
        return user

    def welcome(builder, context):
        if fixed:
            steps = [
                builder.add_transform(send, policy=RETRY),
                builder.add_sink(lambda user: audit.record(user), policy=RETRY),
            ]
        else:
            steps = [builder.add_sink(lambda user: audit.record(send(user)), policy=RETRY)]
        builder.connect(builder.add_source(["ann", "bob"]), *steps)

    harness = pipeline_harness(welcome).with_dependency(inbox, errors=[ConnectionRefusedError])
    harness.with_dependency(audit).run().should_be_successful()
    assert inbox.messages == ["ann", "bob"]
