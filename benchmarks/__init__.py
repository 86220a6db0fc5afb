"""What raygpu costs, beside plain Ray. `python -m benchmarks` runs it all; docs/benchmarks.md has the method."""
