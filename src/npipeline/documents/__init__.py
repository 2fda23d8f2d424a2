"""Runs MongoDB aggregation stages, and `$subPipeline`, over dicts on the npipeline engine."""

from npipeline.documents._catalog import DocumentHooks, supported
from npipeline.documents._errors import (
    DocumentDecodeError,
    DocumentDefinitionError,
    DocumentError,
    DocumentEvaluationError,
)
from npipeline.documents._io import dumps, load_stages, loads
from npipeline.documents._pipeline import DocumentPipeline, aggregate, aggregate_async
from npipeline.documents._registry import PipelineRegistry

__all__ = [
    "DocumentDecodeError",
    "DocumentDefinitionError",
    "DocumentError",
    "DocumentEvaluationError",
    "DocumentHooks",
    "DocumentPipeline",
    "PipelineRegistry",
    "aggregate",
    "aggregate_async",
    "dumps",
    "load_stages",
    "loads",
    "supported",
]
