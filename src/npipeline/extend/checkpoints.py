"""Checkpoint stores for tools and tests: listing and forgetting jobs, and stores of one's own."""

from npipeline._checkpoints.record import JobSummary, list_jobs, reset_job
from npipeline._storage.stores import Lease, MemoryStore, Store

__all__ = ["JobSummary", "Lease", "MemoryStore", "Store", "list_jobs", "reset_job"]
