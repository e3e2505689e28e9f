"""The IR, a graph of pure values that each have a level, and the passes over it."""
