"""Plans faults, makes trials, and reports findings, for any kind of job.

A kind of job implements `SweptJob` in `job.py`. Nothing in this package imports the harness.
"""
