"""A driver runs the first node of a stage (see `flow`), and feeds its outputs to the nodes after it."""
