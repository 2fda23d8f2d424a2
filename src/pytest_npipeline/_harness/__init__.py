"""Makes one run: its mocks, its patches, and the tally of its faults."""
