"""`inject_fault` can make each library's errors, and `is_transient` knows which of them pass."""

import http.client
import smtplib
import socket
import urllib.error

import anthropic
import botocore.exceptions
import httpx2
import openai
import pytest
import urllib3
from adapter_kit import harness_for

from npipeline import ResiliencePolicyBuilder
from npipeline.connectors import is_transient

PASSING = [
    httpx2.ConnectError,
    httpx2.HTTPStatusError,
    *(
        getattr(sdk, name)
        for sdk in (openai, anthropic)
        for name in ("RateLimitError", "APITimeoutError")
    ),
    urllib3.exceptions.MaxRetryError,
    urllib3.exceptions.NewConnectionError,
    urllib3.exceptions.ReadTimeoutError,
    urllib3.exceptions.IncompleteRead,
    urllib.error.URLError,
    urllib.error.HTTPError,
    http.client.IncompleteRead,
    http.client.RemoteDisconnected,
    botocore.exceptions.EndpointConnectionError,
    botocore.exceptions.ReadTimeoutError,
    botocore.exceptions.ResponseStreamingError,
    botocore.exceptions.ClientError,
    type("ProvisionedThroughputExceededException", (botocore.exceptions.ClientError,), {}),
    smtplib.SMTPServerDisconnected,
    smtplib.SMTPConnectError,
    smtplib.SMTPDataError,
]
LASTING = [
    httpx2.UnsupportedProtocol,
    openai.BadRequestError,
    anthropic.AuthenticationError,
    urllib3.exceptions.LocationParseError,
    botocore.exceptions.NoCredentialsError,
    type("NoSuchKey", (botocore.exceptions.ClientError,), {}),
    smtplib.SMTPAuthenticationError,
    smtplib.SMTPRecipientsRefused,
    OSError,
]


@pytest.mark.parametrize(
    "error", [*PASSING, *LASTING], ids=lambda cls: f"{cls.__module__}.{cls.__name__}"
)
def test_a_policy_retries_only_the_errors_that_pass(error):
    policy = ResiliencePolicyBuilder().when(is_transient).retry(1).build()
    result = harness_for(lambda: 1, policy=policy).with_fault("work", error=error).run()
    assert result.success is (error in PASSING)


@pytest.mark.parametrize(
    "error", [urllib.error.URLError, smtplib.SMTPServerDisconnected, openai.RateLimitError]
)
def test_a_sweep_counts_the_skip_of_a_network_error_as_a_loss(error):
    policy = ResiliencePolicyBuilder().on(error).skip().build()
    report = harness_for(lambda: 1, policy=policy).with_mock_sinks().explore(nodes=["work"])
    assert [finding.kind for finding in report.findings] == ["lost"]


def test_a_built_in_error_is_transient_only_if_a_known_client_raised_it():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(ConnectionRefusedError) as refusal:
            smtplib.SMTP(*closed.getsockname(), local_hostname="localhost")
    assert is_transient(refusal.value)
    assert not is_transient(ConnectionRefusedError())
    assert not is_transient(urllib.error.URLError("unknown url type"))
