"""What one run did, and when its faults fire: the recording, the injector, and their records."""
