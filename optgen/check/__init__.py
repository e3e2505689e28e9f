"""Tests every backend on random cases, against intervals that hold whatever rounding can do to a rule."""

from optgen.check.harness import DEFAULT_EXAMPLES, Report, Result, check_spec, replay

__all__ = ["DEFAULT_EXAMPLES", "Report", "Result", "check_spec", "replay"]
