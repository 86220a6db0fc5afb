"""The adapter for plain tasks, actors and placement groups. It runs in every process of a guarded job."""
