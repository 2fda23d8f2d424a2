"""Runs a node on an executor: the driver sends chunks, and a worker binds the node anew."""
