"""The spec language: from text to a checked syntax tree, with diagnostics for its faults."""
