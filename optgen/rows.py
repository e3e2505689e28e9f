"""The two forms of a sparse gradient."""

from collections.abc import Callable
from typing import Any, NamedTuple

# Fills a batch to a fixed shape. Mistakes tend to give -1, the table's length or -2**31, so those stay errors.
PADDING_ID = -(2**31 - 1)
BAD_OFFSETS = "the offsets for {} do not rise from 0 to the number of ids"


class Rows(NamedTuple):
    """The gradient of a table as `values[i]` for row `indices[i]`. Ids are int32 or int64, unsorted, and may repeat.

    `indices` has any shape; `values` has that shape followed by the shape of a row. As a tuple it is a JAX pytree.
    An entry whose id is `PADDING_ID` is not in the batch, whatever its values are.
    """

    indices: Any
    values: Any


class Bags(NamedTuple):
    """The gradient of a table whose rows were summed in bags: `values[b]` for each row that bag `b` names.

    Bag `b` has the ids from `indices[offsets[b]]` up to the next bag's, as in `torch.nn.EmbeddingBag`. The offsets rise
    from 0, and may end with one more that is `len(indices)`. If they are None, each row of a 2-D `indices` is a bag.
    `weights` has a factor for each id, in the dtype of `values`. Ids are as in `Rows`.
    """

    indices: Any
    offsets: Any
    values: Any
    weights: Any = None


Sparse = Rows | Bags


def map_arrays(function: Callable[[Any], Any], grad: Sparse) -> Any:
    return type(grad)(*[None if array is None else function(array) for array in grad])
