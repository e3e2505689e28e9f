"""Runs a spec beside somebody else's optimizer, to find where the two part."""

from optgen.against.findings import Comparison, Parting
from optgen.against.runs import compare

__all__ = ["Comparison", "Parting", "compare"]
