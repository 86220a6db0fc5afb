"""The decisions that are particular to Tune's trials and to RLlib's workers."""
