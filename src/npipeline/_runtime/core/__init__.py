"""These modules know nothing of a running node: tasks, channels, tickets, pacing and errors."""
