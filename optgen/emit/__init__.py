"""Emitters: IR in, source text out."""
