"""Random rules over the whole language, as text. Expressions are built to a level, so nearly all of them compile."""

from hypothesis import strategies as st

WITHIN = {
    "model": ("model",),
    "tensor": ("model", "tensor"),
    "matrix": ("model", "tensor", "matrix"),
    "row": ("model", "tensor", "matrix", "row"),
    "column": ("model", "tensor", "matrix", "column"),
    "element": ("model", "tensor", "matrix", "row", "column", "element"),
}
CONSTANTS = ("0.5", "2", "1", "0", "3", "0.1", "(-1.5)", "1e-3", "4", "pi")
UNARY = (
    *(
        f"{name}({{}})"
        for name in ["abs", "tanh", "sin", "cos", "sigmoid", "sign", "floor", "ceil", "sqrt", "log", "exp"]
    ),
    *("sqrt(abs({}))", "rsqrt(abs({}) + 0.5)", "log(abs({}) + 2)", "log1p(abs({}))", "expm1(-abs({}))", "(-{})"),
    *(f"({{}} ** {power})" for power in ("2", "3", "4", "-1", "1", "0.5")),
    *("({} / 4)", "({} / 3)", "({} * 1)", "({} - 0)", "({} % 2)"),
)
BINARY = (
    *("({} + {})", "({} - {})", "({} * {})") * 3,
    *("({} / {})", "({} / (abs({}) + 0.5))", "({} % {})", "(abs({}) ** tanh({}))"),
    *("min({}, {})", "max({}, {})", "atan2({}, {})"),
)
TERNARY = ("lerp({}, {}, sigmoid({}))", "clip({}, {}, {})")
REDUCTIONS = ("mean", "sum", "norm", "rms", "amax", "amin")
PRODUCTS = (
    "({0} @ transpose({1}) @ {0} / columns)",
    "({0} @ (transpose({0}) @ {1}) / rows)",
    "(0.5 * {0} + ({1} @ transpose({1})) @ {0})",
    "({0} / (1 + norm({1} @ transpose({1}))))",
    "({0} * mean({0} @ transpose({1}), per=row))",
    "(rounded(0.5 * {0} + {1} @ transpose({1}) @ {0}) / norm({0}, per=matrix))",
    "transpose(tanh(transpose({0})) * transpose({1}))",
)
# A matrix state's first value, what it is refreshed to from a value {x}, and how it then acts on a value {y}.
SQUARES = (
    "{x} @ transpose({x})",
    "eigh({x} @ transpose({x}))[1]",
    "qr({m} + {x} @ transpose({x}))[0]",
    "triu({m} @ {x} @ transpose({x}) / (1 + numel))",
    "take({m}, argsort(diagonal({x} @ transpose({x}))))",
    "solve_triangular(eye(rows) + {x} @ transpose({x}), {m}, transposed=true)",
)
THIN = "columns, min(2, rows, columns)"
MATRICES = (
    *((first, value, "{m} @ {y}") for first in ("eye(rows)", "uniform(rows, rows)") for value in SQUARES),
    *(
        (f"{first}({THIN})", value, "{y} @ {m} @ transpose({m})")
        for first in ("zeros", "eye", "normal")
        for value in ("svd({x}, 2)[2]", "tanh(transpose({x}) @ ({x} @ {m}) + eye(" + THIN + "))")
    ),
    ("1 + zeros(1, rows)", "eigh({x} @ transpose({x}))[0]", "transpose({m}) * {y}"),
    ("zeros(1, rows)", "lerp({m}, diagonal({x} @ transpose({x})), 0.5)", "take({y}, argsort(transpose({m})))"),
)
HEAD = """\
def average(x, rate=0.25):
    state kept = 0
    kept = lerp(kept, x, rate)
    return kept

def larger(x, y):
    if x > y:
        return x
    return y + 1

optimizer drawn:
    hyper lr = 0.1 in [0, inf)
    hyper rates = (0.5, 0.9) in [0, 1)
    hyper cap = none in [0, inf)
    option switch = false
"""


class Writer:
    def __init__(self, draw):
        self.draw = draw
        self.lines = []
        self.readable = {
            "model": ["lr", "rates[0]", "rates[1]", "step"],
            "tensor": ["numel", "rows", "columns", "ndim"],
            "matrix": [],
            "row": [],
            "column": [],
            "element": ["grad", "param"],
        }
        self.writable = {"grad": "element"}
        # Each of these rules out sparse or lazy gradients, or fused passes, so most programs go without.
        self.levels = self.pick(
            [
                ("element",),
                ("element", "tensor"),
                ("element", "tensor", "model"),
                ("element", "row"),
                ("element", "matrix", "column"),
                tuple(WITHIN),
            ]
        )
        self.has_products = self.one_in(5)

    def pick(self, choices):
        return self.draw(st.sampled_from(choices))

    def one_in(self, count):
        return self.pick([False] * (count - 1) + [True])

    def emit(self, depth, line):
        self.lines.append("    " * depth + line)

    def leaf(self, level):
        if self.one_in(6):
            return self.pick(CONSTANTS)
        own = self.readable[level] if not self.one_in(3) else []
        return self.pick(own or [name for each in WITHIN[level] for name in self.readable[each]])

    def condition(self, level, size, may_reduce):
        a, b = (self.expression(level, size - 1, may_reduce) for _ in range(2))
        other = self.leaf(level)
        forms = (
            "{} > {}",
            "{} <= {}",
            "{} < {} and {} > 0",
            "{} >= {} or not {} < 1",
            "{} != {}",
            "sign({}) == sign({})",
        )
        return f"({self.pick((*forms, 'isfinite({})')).format(a, b, other)})"

    def expression(self, level, size, may_reduce=True):
        reducible = [each for each in WITHIN[level] if each in self.levels and each != "element"] if may_reduce else []
        kinds = ["binary"] * 4 + ["unary"] * 3 + ["leaf", "ternary", "choice", "condition", "call"]
        kinds += ["reduction"] * (4 if level == "element" else 8) * bool(reducible)
        kinds += ["noise"] + ["product"] * 4 * (self.has_products and may_reduce) if level == "element" else []
        kind = self.pick(kinds) if size > 0 else "leaf"
        if kind in ("unary", "binary", "ternary"):
            form = self.pick({"unary": UNARY, "binary": BINARY, "ternary": TERNARY}[kind])
            return form.format(*(self.expression(level, size - 1, may_reduce) for _ in range(form.count("{}"))))
        if kind == "reduction":
            argument = self.expression(self.pick(("element", "element", *self.levels)), size - 1)
            return f"{self.pick(REDUCTIONS)}({argument}, per={self.pick(reducible[::-1])})"
        if kind == "product":
            return self.pick(PRODUCTS).format(
                *(f"({x} + {self.expression(level, size - 2)})" for x in ("grad", "param"))
            )
        if kind == "choice":
            then, otherwise = (self.expression(level, size - 1, False) for _ in range(2))
            return f"({then} if {self.condition(level, size - 1, may_reduce)} else {otherwise})"
        if kind == "condition":
            return self.condition(level, size, may_reduce)
        if kind == "call":
            return f"larger({self.expression(level, size - 1, may_reduce)}, {self.leaf(level)})"
        return self.pick(("normal()", "uniform()")) if kind == "noise" else self.leaf(level)

    def declare(self, name, level):
        self.readable[level].append(name)
        self.writable[name] = level

    def assignment(self, depth, under="model"):
        """To a variable that is as fine as the condition above it."""
        name = self.pick([name for name, level in self.writable.items() if under in WITHIN[level]][::-1])
        value = self.expression(self.writable[name], 2, under in WITHIN["tensor"])
        self.emit(depth, f"{name} {self.pick(('=', '+=', '-=', '*='))} {value}")

    def statement(self, number):
        kind = self.pick(("state", "state", "local", "local", "assignment", "if", "static", "for", "stateful call"))
        level, name = self.pick(self.levels), f"x{number}"
        if kind == "state":
            first = self.expression(level, 1) if self.one_in(3) else self.pick(CONSTANTS)
            self.emit(1, f"state {name} = {first} per {level}")
            self.declare(name, level)
            self.emit(1, f"{name} = rates[0] * {name} + {self.expression(level, 2)}")
        elif kind == "local":
            self.emit(1, f"{name} = {self.expression(level, 3)}")
            self.declare(name, level)
        elif kind == "stateful call":
            self.emit(1, f"{name} = average({self.expression('element', 2)})")
            self.declare(name, "element")
        elif kind == "assignment":
            self.assignment(1)
        elif kind == "for":
            self.emit(1, f"for _ in range({self.pick((2, 1, 3, 0))}):")
            self.assignment(2)
        else:
            statics = ("switch", "cap is not none and cap > lr", "ndim >= 2", 'named(("bias",))', "step % 2 == 0")
            under = level if kind == "if" else "tensor"
            self.emit(1, f"if {self.condition(level, 2, True) if kind == 'if' else self.pick(statics)}:")
            self.assignment(2, under)
            if self.one_in(2):
                self.emit(1, "else:")
                self.assignment(2, under)

    def matrix_state(self, number):
        """A state with a shape of its own, which is refreshed under a condition, and a value that it has acted on."""
        first, value, use = self.pick(MATRICES)
        names = {"m": f"m{number}", "x": f"given{number}", "y": f"(param + {self.expression('element', 1)})"}
        self.emit(1, f"state m{number} = {first}")
        self.emit(1, f"given{number} = grad + {self.expression('element', 1)}")
        periodic = ("step % 2 == 0", "step == 1 or step % 3 == 0", "true", "step > 1 and mean(grad) > 0")
        self.emit(1, f"if {self.condition('tensor', 1, True) if self.one_in(4) else self.pick(periodic)}:")
        self.emit(2, f"m{number} = {value.format(**names)}")
        self.emit(1, f"acted{number} = {use.format(**names)}")
        self.declare(f"acted{number}", "element")

    def program(self, matrix_states):
        if self.one_in(3):
            level = self.pick(self.levels)
            self.emit(1, f"input extra per {level}")
            self.readable[level].append("extra")
        if self.one_in(5):
            self.emit(1, "if ndim >= 1:")
            self.emit(2, f"view {self.pick(('(shape[0], -1)', '(-1, shape[-1])', '(-1,)', '(shape[0], 1, -1)'))}")
        for number in range(self.draw(st.integers(2, 6))):
            self.statement(number)
            if number < matrix_states:
                self.matrix_state(number)
        if "model" in self.levels and self.one_in(3):
            self.emit(1, f"report shown = {self.expression('model', 2)}")
            self.emit(1, "if shown > 50:")
            self.emit(2, "skip")
        terms = " + ".join(dict.fromkeys([*list(self.writable)[-3:], *(f"acted{n}" for n in range(matrix_states))]))
        self.emit(1, f"param -= lr * ({terms} + {self.expression('element', 2)})")
        return HEAD + "\n".join(self.lines) + "\n"


@st.composite
def programs(draw, matrix_states=0):
    """`matrix_states`, of at most 2, have shapes of their own, and most are refreshed by a decomposition."""
    return Writer(draw).program(matrix_states)
