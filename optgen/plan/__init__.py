"""From a spec, its settings and a description of the tensors to a `Step`. Nothing here touches an array."""
