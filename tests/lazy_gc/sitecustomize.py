"""The suite's time goes on Ray workers that import torch, and a fifth of that on collecting garbage meanwhile."""

import gc

gc.set_threshold(100_000)
