"""A node during a run: opening and closing it, its attempts, and recovery from its errors."""
