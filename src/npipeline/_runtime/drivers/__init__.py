"""A driver runs the first node of a stage. It reads a source or a channel, and feeds the nodes after it."""
