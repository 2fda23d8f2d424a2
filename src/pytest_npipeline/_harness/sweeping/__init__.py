"""The pipeline's side of a sweep: all that concerns nodes, items and policies, and `explore()`."""
