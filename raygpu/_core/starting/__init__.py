"""From a worker's check to a decision: start it, retry it, avoid its GPU, or end the run."""
