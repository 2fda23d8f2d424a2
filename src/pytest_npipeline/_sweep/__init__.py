"""The sweep: plans faults, makes trials, and reports findings."""
