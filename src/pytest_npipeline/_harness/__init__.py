"""Runs one pipeline for a test, with mocks and faults, and records what it did."""
