"""Decides which files of a folder a source reads, and which fields their paths add to the rows."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any, TypeAlias
from urllib.parse import unquote

from npipeline.connectors._errors import ConnectorError, MissingFileError
from npipeline.connectors._files.storage import Storage
from npipeline.connectors._rows import fields_of, is_row_class

PartitionFields: TypeAlias = dict[str, str | None]

_HIDDEN = (".", "_")
_PARTIAL_FILE = re.compile(r"\.partial-[0-9a-f]{8}(?:\.|$)")
"""This matches the name under which a sink leaves the rows of a run that was stopped."""
_REFUSED = {
    "_temporary": "so Spark or Hadoop is still writing it, or has failed to. Wait for that job, "
    "or run it again.",
    "_delta_log": "so it is a Delta table, whose files also hold deleted and replaced rows. Read "
    "it with the deltalake package, in a source of your own.",
}


def files_to_read(folder: Storage, pattern: str | None) -> list[str]:
    """Return the sorted paths of the files to read, relative to `folder`, or refuse the folder."""
    files = []
    for path, is_folder in walk(folder):
        if reason := _REFUSED.get(path.rpartition("/")[2]):
            raise ConnectorError(f"{folder.name} cannot be read: it has {path} in it, {reason}")
        if not is_folder and _is_selected(path, pattern):
            files.append(path)
    if not files:
        matching = "" if pattern is None else f" whose own name matches pattern={pattern!r}"
        raise MissingFileError(
            f"{folder.name} is a folder with no file to read{matching}. Names that begin with . "
            "or _ are left out. Check the path, and that the files have been written."
        )
    return sorted(files)


def walk(folder: Storage, prefix: str = "") -> Iterator[tuple[str, bool]]:
    """Yield each relative path, and whether it is a folder. Do not enter hidden folders."""
    for name, is_folder in folder.folder.entries(f"{folder.file_name}/{prefix}".lstrip("/")):
        yield prefix + name, is_folder
        if is_folder and not name.startswith(_HIDDEN):
            yield from walk(folder, f"{prefix}{name}/")


def _is_selected(path: str, pattern: str | None) -> bool:
    names = path.split("/")
    if any(name.startswith(_HIDDEN) for name in names) or _PARTIAL_FILE.search(names[-1]):
        return False
    return pattern is None or fnmatchcase(names[-1], pattern)


def refuse_own_outputs(
    folder: Storage, pattern: str | None, files: list[str], outputs: Iterable[Storage]
) -> None:
    """Raise if the source would read one of the run's `outputs`, in this job or in the next."""
    inside = folder.identity.replace("\\", "/").rstrip("/") + "/"
    listed = {folder.child(path).identity for path in files}  # this follows symbolic links
    for output in outputs:
        path = output.identity.replace("\\", "/").replace("{part}", "0" * 13)
        if output.identity in listed or (
            path.startswith(inside) and _is_selected(path.removeprefix(inside), pattern)
        ):
            raise ConnectorError(
                f"This run writes {output.name}, which its source would read as a part of the "
                f"folder {folder.name}. Write it elsewhere, begin its name with _, or pass a "
                "pattern= that leaves it out."
            )


def partition_fields(source_path: str, relative_path: str, row_type: Any) -> PartitionFields:
    """Return the fields that the `key=value` folders in a file's path give to its rows.

    `source_path` is what the source was given. `relative_path` leads from there to the file, and
    is empty if the source was given the file itself. A key in `source_path` counts only if
    `row_type` declares it, since those folders may have nothing to do with the data.
    """
    folders = f"{source_path}/{relative_path}".rstrip("/").split("/")[:-1]
    if is_row_class(row_type):
        if not any("=" in folder for folder in folders):
            return {}
        declared = {key: f.name for f in fields_of(row_type) for key in (f.name, *f.aliases)}
        takes_others = getattr(row_type, "model_config", {}).get("extra") == "allow"
    else:  # a TypedDict has annotations, and `dict` has none
        declared = {key: key for key in getattr(row_type, "__annotations__", ())}
        takes_others = True
    first_below = len(folders) - relative_path.count("/")
    fields: PartitionFields = {}
    for index, folder in enumerate(folders):
        key, equals, value = (unquote(x, errors="surrogateescape") for x in folder.partition("="))
        if key and equals and (key in declared or (takes_others and index >= first_below)):
            fields[declared.get(key, key)] = (
                None if value == "__HIVE_DEFAULT_PARTITION__" else value
            )
    return fields


def with_partition(record: Any, fields: PartitionFields) -> Any:
    """Return `record` with those of `fields` that it lacks. Only a dict can be given fields."""
    if not isinstance(record, dict):
        return record
    return record | {key: value for key, value in fields.items() if key not in record}
