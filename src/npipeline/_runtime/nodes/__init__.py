"""These modules hold a node during a run: its lifecycle, its attempts, and recovery from its errors."""
