"""Where raygpu 0.1.0 had names that users' checkpoints may have pickled."""
