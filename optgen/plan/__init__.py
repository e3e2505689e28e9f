"""Plans a `Step` from a spec, its settings and a description of the tensors. Nothing here touches an array."""
