"""Workers that have started: what befalls them, whose fault it was, and whether they are restarted."""
