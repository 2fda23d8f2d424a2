"""A MkDocs hook: the build fails if a public module exports a name that the reference leaves out."""

import logging
from pathlib import Path

import griffe

SOURCE = Path(__file__).parents[1] / "src"
log = logging.getLogger("mkdocs.hooks.check_reference")


def exported_names(module):
    yield from (f"{module.path}.{name}" for name in module.exports or ())
    for name, member in module.members.items():
        if not member.is_alias and member.is_module and not name.startswith("_"):
            yield from exported_names(member)


def on_post_build(config):
    documented = config.plugins["mkdocstrings"].handlers.inventory
    for package in ("npipeline", "pytest_npipeline"):
        for name in exported_names(griffe.load(package, search_paths=[SOURCE])):
            if name not in documented:
                log.warning("%s is on no page. Add its module to docs/api/.", name)
