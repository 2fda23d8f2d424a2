"""Says how AWS services report a failure: of a whole request, or of some entries of a batch."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping
from typing import Any

from pytest_npipeline._interception.adapters.http import reason_for

MESSAGE = "injected fault"
_S3_CODES = {404: "NoSuchKey", 403: "AccessDenied", 500: "InternalError", 503: "SlowDown"}
# For each status: a pattern for the service's own code, and the code to use if it has none.
_CODES = {
    429: ("Throttl(?<!KMSThrottl)(?<!KmsThrottl)|ThroughputExceeded|TooManyRequests", "Throttling"),
    500: ("^Internal", "InternalFailure"),
    503: ("^ServiceUnavailable", "ServiceUnavailable"),
}
_BATCHES = {
    "kinesis.PutRecords": ("Records",),
    "firehose.PutRecordBatch": ("Records",),
    "sqs.SendMessageBatch": ("Entries",),
    "s3.DeleteObjects": ("Delete", "Objects"),
}
_BATCH_WRITE = "dynamodb.BatchWriteItem"


def error_code(service: str, operation: Any, status: int) -> str:
    """Return the code that this operation's error has, when it comes with this status."""
    if operation.http.get("method") == "HEAD":
        return str(status)  # The reply has no body that could hold a code.
    if service == "s3" and status in _S3_CODES:
        return _S3_CODES[status]
    pattern, default = _CODES.get(status, ("^$", reason_for(status).replace(" ", "")))
    codes = (shape.error_code for shape in operation.error_shapes)
    return next((code for code in codes if re.search(pattern, code)), default)


def split_batch(name: str, parameters: Mapping[str, Any]) -> tuple[Any, list[Any]]:
    """Return the parameters for the first half of a batch, and the entries of the second half.

    The parameters are None if no entry is left. There are no entries if the call is not a batch.
    """
    kept = dict(parameters)
    if name == _BATCH_WRITE:
        tables = parameters["RequestItems"]
        entries = [(table, entry) for table in tables for entry in tables[table]]
        half = len(entries) // 2
        kept["RequestItems"] = _by_table(entries[:half])
        # If DynamoDB can write none of the entries, it raises an error instead.
        return kept, entries[half:] if half else []
    if name not in _BATCHES:
        return None, []
    *outer, key = _BATCHES[name]
    holder = kept
    for part in outer:
        holder[part] = dict(holder[part])
        holder = holder[part]
    entries = list(holder[key])
    holder[key] = entries[: len(entries) // 2]
    return kept if holder[key] else None, entries[len(entries) // 2 :]


def add_failures(name: str, reply: dict[str, Any], failed: list[Any]) -> None:
    """Add to a parsed reply what the service says about entries that have failed."""
    if name == _BATCH_WRITE:
        # boto3's resources convert the reply in place.
        reply["UnprocessedItems"] = copy.deepcopy(_by_table(failed))
    elif name == "s3.DeleteObjects":
        error = {"Code": "InternalError", "Message": MESSAGE}
        keys = ({k: entry[k] for k in ("Key", "VersionId") if k in entry} for entry in failed)
        reply.setdefault("Errors", []).extend(key | error for key in keys)
    elif name == "sqs.SendMessageBatch":
        refusal = {"SenderFault": False, "Code": "InternalError", "Message": MESSAGE}
        reply.setdefault("Failed", []).extend({"Id": entry["Id"]} | refusal for entry in failed)
    else:
        results, count, code = (
            ("Records", "FailedRecordCount", "ProvisionedThroughputExceededException")
            if name == "kinesis.PutRecords"
            else ("RequestResponses", "FailedPutCount", "ServiceUnavailableException")
        )
        errors = ({"ErrorCode": code, "ErrorMessage": MESSAGE} for _ in failed)
        reply.setdefault(results, []).extend(errors)
        reply[count] = reply.get(count, 0) + len(failed)


def _by_table(entries: list[tuple[str, Any]]) -> dict[str, list[Any]]:
    tables: dict[str, list[Any]] = {}
    for table, entry in entries:
        tables.setdefault(table, []).append(entry)
    return tables
