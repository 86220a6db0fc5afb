"""The RLlib adapter. For RLlib's own names, import from `ray.rllib`."""
