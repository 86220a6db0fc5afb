"""Starting Ray, fit, placement and recovery: what the three adapters share. This knows Ray core only."""
