"""From a session's events to the report, and to the columns of a result."""
