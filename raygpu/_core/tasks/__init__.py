"""Plain tasks, actors and placement groups: when each may enter Ray's queue, and whether it may stay where it lands."""
