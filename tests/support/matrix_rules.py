"""Short rules that between them use each matrix function, and state of its own shape."""

ROTATED = """
    hyper lr = 0.01 in (0, 1)
    option every = 3 in (2, 3)
    state L = zeros(rows, rows)
    state v = 0
    L = 0.9 * L + 0.1 * grad @ transpose(grad)
    state Q = eigh(L)[1]
    if step % every == 0:
        Q = take(Q, argsort(-diagonal(transpose(Q) @ L @ Q)))
        Q, _ = qr(L @ Q)
    rotated = transpose(Q) @ grad
    v = 0.9 * v + 0.1 * rotated ** 2
    param -= lr * Q @ (rotated / (sqrt(v) + 1e-3))
"""
LOW_RANK = """
    hyper lr = 0.01 in (0, 1)
    r = min(2, rows, columns)
    state P = normal(rows, r)
    state m = zeros(r, columns)
    state largest = zeros(1, r)
    if step % 2 == 0:
        P, largest, _ = svd(grad, r)
    m = 0.9 * m + transpose(P) @ grad
    param -= lr * P @ m
"""
TRIANGULAR = """
    hyper lr = 0.01 in (0, 1)
    state U = eye(rows)
    U = 0.9 * U + 0.1 * (eye(rows) + triu(grad @ transpose(grad)) / (1 + sum(grad ** 2, per=matrix)))
    update = solve_triangular(U, solve_triangular(U, grad, transposed=true))
    param -= lr * take(update, argsort(amax(grad, per=row) > 1))
"""
MATRIX_RULES = {"rotated": ROTATED, "low rank": LOW_RANK, "triangular": TRIANGULAR}
