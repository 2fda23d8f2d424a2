"""Runs boto3, aiobotocore and s3fs on moto, and compares their injected faults with real ones."""

import io
import logging
import socket
import uuid
from contextlib import asynccontextmanager, closing, suppress

import aiobotocore.config
import aiobotocore.session
import boto3
import botocore.config
import moto
import pytest
import s3fs
from adapter_kit import calls_of, done, error_of, harness_for, outcome
from botocore import exceptions
from moto.server import ThreadedMotoServer

from npipeline import ConfigurationError
from npipeline.connectors import is_transient

KEYS = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy", "region_name": "us-east-1"}
SESSIONS = {"boto3": boto3.Session(), "aiobotocore": aiobotocore.session.get_session()}
each_library = pytest.mark.parametrize("library", SESSIONS)


@pytest.fixture(scope="module", autouse=True)
def no_look_ups():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setattr(logging.getLogger("werkzeug"), "disabled", True)
        yield


@pytest.fixture(scope="module")
def aws(no_look_ups):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield "http://127.0.0.1:{1}".format(*server.get_host_and_port())
    server.stop()
    server._server.server_close()


def boto3_client(service, url, **config):
    config = botocore.config.Config(proxies={}, **config)
    return closing(SESSIONS["boto3"].client(service, endpoint_url=url, config=config, **KEYS))


@asynccontextmanager
async def opened(library, service, url, attempts=1, **config):
    config["retries"] = {"total_max_attempts": attempts}
    if library == "boto3":
        with boto3_client(service, url, **config) as client:
            yield client
    else:
        options = {"config": aiobotocore.config.AioConfig(proxies={}, **config), **KEYS}
        async with SESSIONS[library].create_client(service, endpoint_url=url, **options) as client:
            yield client


@pytest.fixture
def bucket(aws):
    with boto3_client("s3", aws) as s3:
        s3.create_bucket(Bucket=(name := uuid.uuid4().hex))
        s3.name = name
        s3.keys = lambda: [each["Key"] for each in s3.list_objects(Bucket=name).get("Contents", [])]
        yield s3


async def get(library, url, size=None, **config):
    """Return what the error of a download looks like, and the bytes that came before it."""
    chunks = []

    async def download():
        async with opened(library, "s3", url, **config) as s3:
            body = (await done(s3.get_object(Bucket="bucket", Key="key")))["Body"]
            with closing(body):
                while chunk := await done(body.read(size)):
                    chunks.append(chunk)

    error = await error_of(download)
    reply = error.response if isinstance(error, exceptions.ClientError) else {}
    status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode")
    received = b"".join(chunks) if library == "boto3" else None
    return (
        type(error).__name__,
        reply.get("Error", {}).get("Code"),
        status,
        is_transient(error),
        received,
    )


@each_library
def test_a_refusal_is_what_a_closed_port_gives(library, server):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        real = outcome(lambda: get(library, f"http://127.0.0.1:{closed.getsockname()[1]}"))
    assert outcome(lambda: get(library, server.url), "s3.GetObject") == real
    assert real[3]
    assert server.received == []


@each_library
@pytest.mark.parametrize(
    ("path", "size", "fault"),
    [
        ("hang-up", None, {"phase": "after", "error": exceptions.ConnectionClosedError}),
        ("cut", None, {"failure": "cut_body"}),
        ("cut", 5, {"failure": "cut_body"}),
        ("503", None, {"status": 503}),
        ("503", None, {"error": exceptions.ClientError}),
    ],
)
def test_a_fault_is_what_the_real_failure_gives(library, server, path, size, fault):
    server.body = b"<Error><Code>SlowDown</Code><Message>Reduce your rate.</Message></Error>"
    real = outcome(lambda: get(library, f"{server.url}/{path}", size))
    assert outcome(lambda: get(library, server.url, size), "s3", **fault) == real
    assert real[3]


def test_the_default_lost_reply_is_what_a_silent_server_gives(server):
    real = outcome(lambda: get("boto3", f"{server.url}/silent", read_timeout=0.2))
    assert outcome(lambda: get("boto3", server.url), "s3", phase="after") == real


@each_library
@pytest.mark.parametrize(
    "fault", [{}, {"phase": "after"}, {"status": 503}, {"status": 500, "phase": "after"}]
)
def test_each_attempt_is_one_call_and_botocore_retries_a_fault(library, aws, bucket, fault):
    async def work():
        async with opened(library, "s3", aws, attempts=5) as s3:
            reply = await done(s3.put_object(Bucket=bucket.name, Key="a", Body=io.BytesIO(b"row")))
        return reply["ResponseMetadata"]["RetryAttempts"]

    chosen = {"when": lambda call: call.kwargs["Key"] == "a", "times": 4}
    result = harness_for(work).with_fault("s3.PutObject", **chosen, **fault).run()
    assert result.output == [4]
    assert list(map(str, result.calls)) == [f"s3.PutObject({bucket.name}/a)"] * 5
    assert result.calls[-1].time > 0
    assert bucket.get_object(Bucket=bucket.name, Key="a")["Body"].read() == b"row"


def test_a_status_uses_up_a_body_that_is_a_stream(aws, bucket):
    async def work():
        body = io.BytesIO(b"row")
        async with opened("boto3", "s3", aws) as s3:
            await error_of(lambda: s3.put_object(Bucket=bucket.name, Key="a", Body=body))
        return body.read()

    assert outcome(work, "s3", status=503) == b""


def test_throttling_has_the_services_own_error(aws):
    async def work():
        async with opened("boto3", "kinesis", aws) as kinesis:
            error = await error_of(
                lambda: kinesis.put_record(StreamName="s", Data="", PartitionKey="k")
            )
        return type(error).__name__

    assert (
        outcome(work, "kinesis.PutRecord", status=429) == "ProvisionedThroughputExceededException"
    )


def test_motos_own_mock_is_below_the_faults(server, monkeypatch):
    monkeypatch.setenv("MOTO_S3_CUSTOM_ENDPOINTS", url := server.url)
    config = {"core": {"reset_boto3_session": False}}
    with (
        moto.mock_aws(config=config),
        boto3_client("s3", url, retries={"total_max_attempts": 1}) as s3,
    ):
        s3.create_bucket(Bucket="mocked")
        for phase, count in [("before", 0), ("after", 1)]:
            put = lambda: s3.put_object(Bucket="mocked", Key="a", Body=b"row")  # noqa: E731
            harness_for(put).with_fault("s3", phase=phase).run().should_fail(
                exceptions.BotoCoreError
            )
            assert s3.list_objects_v2(Bucket="mocked")["KeyCount"] == count
        harness = harness_for(lambda: s3.get_object(Bucket="mocked", Key="a")["Body"].read())
        harness.with_fault("s3", failure="cut_body").run().should_fail(
            exceptions.ResponseStreamingError
        )


@each_library
@pytest.mark.parametrize("keys", ["a", "abcd"])
def test_some_objects_are_not_deleted(library, aws, bucket, keys):
    for key in keys:
        bucket.put_object(Bucket=bucket.name, Key=key)

    async def work():
        async with opened(library, "s3", aws) as s3:
            objects = {"Objects": [{"Key": key} for key in keys]}
            reply = await done(s3.delete_objects(Bucket=bucket.name, Delete=objects))
        return [[each["Key"] for each in reply.get(part, [])] for part in ("Deleted", "Errors")]

    half = len(keys) // 2
    assert outcome(work, "s3", failure="partial_batch") == [[*keys[:half]], [*keys[half:]]]
    assert bucket.keys() == [*keys[half:]]


def test_some_messages_are_not_sent(aws):
    with boto3_client("sqs", aws) as sqs:
        queue = {"QueueUrl": sqs.create_queue(QueueName=uuid.uuid4().hex)["QueueUrl"]}
        entries = [{"Id": name, "MessageBody": name} for name in "ab"]
        reply = outcome(
            lambda: sqs.send_message_batch(Entries=entries, **queue), "sqs", failure="partial_batch"
        )
        assert [[each["Id"] for each in reply[part]] for part in ("Successful", "Failed")] == [
            ["a"],
            ["b"],
        ]
        messages = sqs.receive_message(MaxNumberOfMessages=10, **queue)["Messages"]
        assert [message["Body"] for message in messages] == ["a"]


def test_some_records_are_not_put(aws):
    with boto3_client("kinesis", aws) as kinesis:
        kinesis.create_stream(StreamName=(name := uuid.uuid4().hex), ShardCount=1)
        records = [{"Data": data, "PartitionKey": "k"} for data in (b"a", b"b")]
        put = lambda: kinesis.put_records(StreamName=name, Records=records)  # noqa: E731
        reply = outcome(put, "kinesis.PutRecords", failure="partial_batch")
        assert reply["FailedRecordCount"] == 1
        assert ["ErrorCode" in each for each in reply["Records"]] == [False, True]
        shard = {"ShardId": reply["Records"][0]["ShardId"], "ShardIteratorType": "TRIM_HORIZON"}
        start = kinesis.get_shard_iterator(StreamName=name, **shard)["ShardIterator"]
        assert [each["Data"] for each in kinesis.get_records(ShardIterator=start)["Records"]] == [
            b"a"
        ]


def test_some_records_are_not_delivered(aws, bucket):
    with boto3_client("firehose", aws) as firehose:
        name = {"DeliveryStreamName": uuid.uuid4().hex}
        target = {
            "RoleARN": "arn:aws:iam::123456789012:role/r",
            "BucketARN": f"arn:aws:s3:::{bucket.name}",
        }
        firehose.create_delivery_stream(ExtendedS3DestinationConfiguration=target, **name)
        put = lambda: firehose.put_record_batch(Records=[{"Data": b"a"}, {"Data": b"b"}], **name)  # noqa: E731
        reply = outcome(put, "firehose", failure="partial_batch")
    assert reply["FailedPutCount"] == 1
    assert ["ErrorCode" in each for each in reply["RequestResponses"]] == [False, True]
    assert bucket.get_object(Bucket=bucket.name, Key=bucket.keys()[0])["Body"].read() == b"a"


def test_boto3s_batch_writer_sends_the_unprocessed_items_again(aws):
    config = botocore.config.Config(proxies={})
    database = SESSIONS["boto3"].resource("dynamodb", endpoint_url=aws, config=config, **KEYS)
    with closing(database.meta.client):
        table = database.create_table(
            TableName=uuid.uuid4().hex,
            KeySchema=[{"AttributeName": "id", "KeyType": "HASH"}],
            AttributeDefinitions=[{"AttributeName": "id", "AttributeType": "N"}],
            BillingMode="PAY_PER_REQUEST",
        )

        def write():
            with table.batch_writer() as batch:
                for number in range(4):
                    batch.put_item({"id": number})

        result = (
            harness_for(write).with_fault("dynamodb", failure="partial_batch", times=None).run()
        )
        # DynamoDB never answers that a batch of one item is unprocessed.
        assert [len(call.kwargs["RequestItems"][table.name]) for call in result.calls] == [4, 2, 1]
        assert sorted(item["id"] for item in table.scan()["Items"]) == [0, 1, 2, 3]


def test_a_mistyped_service_is_refused():
    with pytest.raises(ConfigurationError, match="names no dependency"):
        harness_for(print).with_fault("sqz.SendMessage").run()


@pytest.fixture
def files(aws):
    options = {"client_kwargs": {"region_name": "us-east-1"}, "config_kwargs": {"proxies": {}}}
    return s3fs.S3FileSystem(key="dummy", secret="dummy", endpoint_url=aws, **options)


def test_s3fs_is_watched_and_its_waits_are_skipped(files, bucket):
    write = lambda: files.pipe(f"{bucket.name}/a", b"row") and None  # noqa: E731
    assert calls_of(write) == ["s3.PutObject"]
    result = harness_for(write).with_fault("s3", status=503, times=12).run().should_be_successful()
    assert len(result.calls) == 13
    assert result.calls[-1].time > 1


@pytest.mark.slow
@pytest.mark.parametrize("swallows", [False, True])
def test_a_sweep_finds_a_swallowed_error_of_s3fs(files, bucket, swallows):
    def write():
        with suppress(*[OSError, exceptions.BotoCoreError] * swallows):
            files.pipe(f"{bucket.name}/a", b"row")

    report = harness_for(write, idempotent=True).explore(
        nodes=["work"],
        before_each=lambda: bucket.delete_object(Bucket=bucket.name, Key="a"),
        check=lambda result: bucket.keys() == ["a"],
        rerun=True,
    )
    assert [finding.kind for finding in report.findings] == ["check"] * swallows, str(report)
