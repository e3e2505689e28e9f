"""Lowers a checked spec and its settings to the IR."""
