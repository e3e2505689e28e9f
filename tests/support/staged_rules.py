"""Bodies of rules that have fused passes between stages of matrix products."""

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
# It has states, noise and reductions in shapes of their own, a first value, and a refresh on every other step.
PRECONDITIONED = """
    state L = zeros(rows, rows)
    state Q = eye(rows)
    state v = zeros(rows, 2)
    state sketch = normal(columns, 2)
    L = 0.9 * L + 0.1 * grad @ transpose(grad)
    if step % 2 == 0:
        Q, _ = qr(Q + L @ Q / norm(L, per=matrix))
    R = transpose(Q) @ grad @ sketch
    v = 0.9 * v + (1 - 0.5 ** step) * R ** 2 / mean(R ** 2)
    param -= 0.1 * (Q @ (R / (sqrt(v) + 0.1)) @ transpose(sketch)) / (1 + norm(v, per=row))
"""
# Whether it refreshes depends on the gradient.
DRIFTING = """
    state Q = eye(rows)
    state refreshes = 0 per tensor
    if step % 2 == 0 and sum(transpose(Q) @ grad) > 0:
        Q, _ = qr(grad @ transpose(grad) + eye(rows))
        refreshes += 1
    param -= Q @ grad
"""
