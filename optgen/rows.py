"""The sparse gradient."""

from typing import Any, NamedTuple

# Fills a batch to a fixed shape. Mistakes tend to give -1, the table's length or -2**31, so those stay errors.
PADDING_ID = -(2**31 - 1)


class Rows(NamedTuple):
    """The gradient of a table as `values[i]` for row `indices[i]`. Ids are int32 or int64, unsorted, and may repeat.

    `indices` has any shape; `values` has that shape followed by the shape of a row. As a tuple it is a JAX pytree.
    An entry whose id is `PADDING_ID` is not in the batch, whatever its values are.
    """

    indices: Any
    values: Any
