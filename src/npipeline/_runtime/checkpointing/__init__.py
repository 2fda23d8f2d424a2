"""Takes checkpoints: `pausing` says when, `capturing` what, and `checkpointer` in which steps."""
