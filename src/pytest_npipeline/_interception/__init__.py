"""Watches the calls that a job makes to services, and injects faults into them.

It knows nothing of pipelines. To use it around any code, make a `CallWatcher`, and enter
`intercepting(watcher)` and `watcher.active()`.
"""
