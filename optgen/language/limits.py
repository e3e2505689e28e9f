"""Bounds the size of a spec, far above any real rule, so that a huge one is refused quickly and recursion is safe."""

MAX_FILE_SIZE = 100_000  # characters
MAX_EXPRESSION_DEPTH = 100  # each operator of a chain such as `a + b + c` is one level
MAX_NODES_PER_TOKEN = 8  # only chained comparisons, which repeat their middle operands, can exceed it
MAX_BLOCK_DEPTH = 40  # each `elif` is one level
MAX_PARAMETERS = 64
MAX_IMPORT_DEPTH = 16
MAX_CALL_DEPTH = 16
MAX_RULES = 64  # in one spec, counting a wrapper once for each set of rules that it is applied to
MAX_INLINED_DEPTH = 150  # blocks and expressions together, through every call
MAX_INLINED_SIZE = 200_000  # statements and expressions, with every call inlined
MAX_ERRORS = 20  # the search for faults ends once it has this many
