"""These modules take checkpoints: `pausing` decides when, `capture` what, and `checkpointer` how."""
