"""The fixed code around an emitted rule. It imports nothing of optgen, so that compiled packages can have a copy."""
