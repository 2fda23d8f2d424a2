"""Lets tools and tests list and forget jobs, and write checkpoint stores of their own."""

from npipeline._checkpoints.history import list_runs
from npipeline._checkpoints.record import JobSummary, UnfinishedJobError, list_jobs, reset_job
from npipeline._storage.history import RunSummary
from npipeline._storage.stores import Lease, MemoryStore, Store

__all__ = [
    "JobSummary",
    "Lease",
    "MemoryStore",
    "RunSummary",
    "Store",
    "UnfinishedJobError",
    "list_jobs",
    "list_runs",
    "reset_job",
]
