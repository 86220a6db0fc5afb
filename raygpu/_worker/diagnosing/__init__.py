"""From an error of CUDA's or torch's to its cause and a fix."""
