"""Intercepts the calls that a run makes to fakes, client libraries and its own stores."""
