"""The check that runs inside every GPU worker, and the diagnosis of what it meets."""
