"""The operators, which are nodes that keep state across items. `base.py` says how to write one."""
