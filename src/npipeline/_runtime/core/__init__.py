"""A node during a run, its attempts and their recovery, and what all nodes share."""
