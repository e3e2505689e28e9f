"""Bodies of rules that have a fused pass between two stages of matrix products."""

ROTATED_ADAM = """
    state m = 0
    state v = 0
    basis = transpose(param) @ param / numel
    rotated = grad @ basis
    m = 0.9 * m + 0.1 * rotated
    v = 0.99 * v + 0.01 * rotated ** 2
    param -= 0.1 * (m / (sqrt(v) + 0.1)) @ basis
"""
CLIPPED_BETWEEN = """
    cubed = grad @ transpose(grad) @ grad
    clipped = cubed / max(1, norm(cubed, per=model))
    param -= clipped @ transpose(grad) @ clipped
"""
