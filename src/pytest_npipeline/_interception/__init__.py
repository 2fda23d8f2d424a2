"""Watches the calls that a job makes to services, and injects faults into them."""
