"""What runs in a worker: the check of its cards, and the watch on their use."""
