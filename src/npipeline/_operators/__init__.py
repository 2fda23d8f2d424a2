"""Batches, joins and aggregates, as plain objects that one driver runs. See `base.Operator`."""
