"""These modules take checkpoints. `pausing` decides when, and `checkpointer` saves the state."""
