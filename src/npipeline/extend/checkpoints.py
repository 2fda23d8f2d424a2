"""Checkpoint stores for tools and tests: listing and forgetting jobs, and stores of one's own."""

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
