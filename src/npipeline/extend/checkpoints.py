"""Lets tools and tests list and forget jobs, and write checkpoint stores of their own."""

from npipeline._checkpoints.record import JobSummary, list_jobs, reset_job
from npipeline._context.context import keep_results_in
from npipeline._storage.stores import Lease, MemoryStore, Store

__all__ = [
    "JobSummary",
    "Lease",
    "MemoryStore",
    "Store",
    "keep_results_in",
    "list_jobs",
    "reset_job",
]
