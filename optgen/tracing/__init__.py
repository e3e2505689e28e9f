"""Shows what each line of a rule computes in one step, without taking the step."""

from optgen.tracing.lines import Line, Origin, TensorTrace, Trace
from optgen.tracing.twin import trace

__all__ = ["Line", "Origin", "TensorTrace", "Trace", "trace"]
