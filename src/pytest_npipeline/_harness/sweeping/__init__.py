"""This package has the parts of a sweep that know of nodes, items and policies, and `explore()`."""
