"""A report for people to read: its summary, its page and its DataFrame."""
