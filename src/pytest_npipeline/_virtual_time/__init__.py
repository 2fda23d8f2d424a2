"""Runs async code in virtual time, so that waits take no real time, and detects a stuck run."""
