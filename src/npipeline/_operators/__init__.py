"""An operator is a node that keeps state across items. `base.py` says how to write one."""
