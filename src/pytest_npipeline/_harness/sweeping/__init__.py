"""A run with its reruns and its replay, and what a test sees of that."""
