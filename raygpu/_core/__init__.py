"""What a run decides, and its record. Nothing here imports Ray."""
