"""What is particular to the libraries that run in a worker."""
