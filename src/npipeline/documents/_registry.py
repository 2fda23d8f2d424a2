"""Stores the named, versioned pipelines that `$subPipeline` can call."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from npipeline._text import brief
from npipeline.documents._errors import DocumentDefinitionError, Refusal, nearest
from npipeline.documents._io import admit_definition, load_json

_NAME = re.compile(r"(?!.*::)[^@$:\s]([^@\n]*[^@:\s])?")
_VERSION = re.compile(r"[vV]?([0-9]{1,18}(?:\.[0-9]{1,18})*)")
_FIELDS = ("name", "stages", "version", "description")


@dataclass(frozen=True)
class RegisteredPipeline:
    """One version of a registered pipeline. `label` is `name@version`, or the name alone."""

    name: str
    label: str
    stages: list[Any]


class PipelineRegistry:
    """Named, versioned lists of stages, which `$subPipeline` calls as `"name"` or `"name@2"`.

    A reference with no version means the highest. The registry keeps its own copy of the stages,
    and does not check them: each `DocumentPipeline` that uses them does, when it is made, and is
    not affected by what is registered later.
    """

    def __init__(self) -> None:
        self._entries: dict[str, dict[tuple[int, ...], RegisteredPipeline]] = {}

    @classmethod
    def load(cls, source: str | os.PathLike[str] | Mapping[str, Any]) -> Self:
        """Load `{"pipelines": [{"name": ..., "stages": [...]}]}`, from a mapping or a JSON file.

        An entry may also have a `version`, as for `register`, and a `description`.

        Raises:
            DocumentDecodeError: The file cannot be read, or is not JSON.
            DocumentDefinitionError: An entry is malformed, or is there twice.
        """
        is_file = isinstance(source, str | os.PathLike)
        data = load_json(source) if isinstance(source, str | os.PathLike) else source
        origin = str(source) if is_file else "registry"
        if not isinstance(data, Mapping) or not isinstance(data.get("pipelines"), list | tuple):
            raise DocumentDefinitionError(
                origin, 'it must be like {"pipelines": [{"name": "a", "stages": []}]}.'
            )
        registry = cls()
        for index, entry in enumerate(data["pipelines"]):
            place = f"{origin}: pipelines[{index}]"
            if not isinstance(entry, Mapping) or "name" not in entry or "stages" not in entry:
                raise DocumentDefinitionError(place, "it must be an object with name and stages.")
            for field in entry:
                if field not in _FIELDS:
                    reason = f"the field {brief(field)} is unknown. {nearest(str(field), _FIELDS)}"
                    raise DocumentDefinitionError(place, reason)
            registry._add(entry["name"], entry["stages"], entry.get("version"), place)
        return registry

    def register(
        self, name: str, stages: Sequence[Mapping[str, Any]], version: int | str | None = None
    ) -> None:
        """Add one pipeline.

        Args:
            name: Text with no `@` or `::`, which does not start with `$`.
            stages: Its stages, which are copied.
            version: Numbers with dots. `2`, `"v2"` and `"2.0"` are the same, and `"1.10"` is above
                `"1.9"`. A pipeline with no version is below any that has one.

        Raises:
            DocumentDefinitionError: An argument is malformed, or this version is registered
                already. The registry is then unchanged.
        """
        self._add(name, stages, version, f"register({brief(name)})")

    def _find(self, reference: str) -> RegisteredPipeline:
        """Return the pipeline that `name` or `name@version` refers to."""
        name, at, version = reference.partition("@")
        if name not in self._entries:
            hint = nearest(name, self._entries) if self._entries else "Pass a registry that has it."
            raise Refusal(f"no pipeline named {brief(name)} is registered. {hint}")
        versions = self._entries[name]
        wanted = _version(version) if at else max(versions)
        if wanted not in versions:
            labels = ", ".join(versions[own].label for own in sorted(versions))
            raise Refusal(f"{reference} is not registered. Use one of: {labels}.")
        return versions[wanted]

    def _add(self, name: Any, stages: Any, version: Any, place: str) -> None:
        try:
            if not isinstance(name, str) or not _NAME.fullmatch(name):
                raise Refusal(
                    f"{brief(name)} cannot name a pipeline. Use text with no '@' or '::', which "
                    "does not start with '$'; give the version apart."
                )
            if not isinstance(stages, list | tuple):
                raise Refusal(f"stages must be an array, not {brief(stages)}.")
            number = () if version is None else _version(version)
            label = f"{name}@{'.'.join(map(str, number))}" if number else name
            if number in self._entries.get(name, ()):
                raise Refusal(f"{label} is registered already. Give this one a new version.")
        except Refusal as refusal:
            raise DocumentDefinitionError(place, refusal.reason) from None
        entry = RegisteredPipeline(name, label, admit_definition(stages, place))
        self._entries.setdefault(name, {})[number] = entry


def _version(version: Any) -> tuple[int, ...]:
    # A float is refused, since 1.10 would be 1.1.
    match = _VERSION.fullmatch(str(version)) if isinstance(version, int | str) else None
    if match is None:
        raise Refusal(f'{brief(version)} is not a version. Write it like 2, "v2" or "1.10".')
    numbers = [int(part) for part in match[1].split(".")]
    while len(numbers) > 1 and not numbers[-1]:
        numbers.pop()
    return tuple(numbers)
