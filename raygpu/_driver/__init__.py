"""A run's life in the user's own process: its settings, starting Ray, and the report's file."""
