"""An export writes compressed lines to S3 through smart_open."""

import gzip

import boto3
import moto
import pytest
import smart_open


def export(s3, lines):
    with smart_open.open("s3://exports/items.gz", "w", transport_params={"client": s3}) as file:
        file.writelines(lines)


@pytest.fixture
def s3():
    with moto.mock_aws():
        client = boto3.client(
            "s3", "us-east-1", aws_access_key_id="dummy", aws_secret_access_key="dummy"
        )
        client.create_bucket(Bucket="exports")
        yield client


@pytest.mark.explore(job=export)
def test_the_export_is_whole(s3):
    export(s3, ["bolt\n", "nut\n"])

    saved = s3.get_object(Bucket="exports", Key="items.gz")["Body"].read()
    assert gzip.decompress(saved) == b"bolt\nnut\n"
