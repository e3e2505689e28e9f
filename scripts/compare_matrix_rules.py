"""Retakes the table and the picture of docs/matrices.md, on one thread. It takes about five minutes."""

import time

import torch
from matplotlib.figure import Figure

import optgen
from examples import language_model
from scripts.draw_images import IMAGES

STEPS = 500
# Each is the best of up to three that were tried.
RATES = {
    "adamw": 1e-2,
    "muon_adamw": 2e-2,
    "adamuon": 2e-2,
    "scion": 3e-2,
    "dion": 4e-2,
    "soap": 2e-2,
    "kl_soap": 1.5e-2,
    "shampoo": 1e-2,
    "splus": 0.5,
    "psgd_kron": 3e-3,
    "galore": 2e-2,
    "apollo": 2e-2,
}
UPSTREAM_OF = {rule: name for name, rule in language_model.UPSTREAMS.items() if rule != "adamw"}
PANELS = {
    "orthogonal updates": ("muon_adamw", "adamuon", "scion", "dion"),
    "preconditioners": ("soap", "kl_soap", "shampoo", "splus", "psgd_kron"),
    "low rank": ("galore", "apollo"),
}

WIDTH = 384
BLOCK = [(3 * WIDTH, WIDTH), (WIDTH, WIDTH), (4 * WIDTH, WIDTH), (WIDTH, 4 * WIDTH)]
WARM_STEPS, TIMED_STEPS = 11, 20
# Where a rule refreshes, it does so twice in the timed steps.
TIMED_SETTINGS = {
    "dion": {"rank": WIDTH // 2},
    "shampoo": {"preconditioning_compute_steps": 10, "graft_type": "rmsprop"},
    "splus": {"inverse_steps": 10},
    "psgd_kron": {"pre_conditioner_update_probability": 0.1},
    "galore": {"update_proj_gap": 10},
    "apollo": {"update_proj_gap": 10},
}


def costs(name: str) -> tuple[float, float, float]:
    """Measures on a transformer block the milliseconds of a step and of a refresh, and the state's bytes per weight."""
    params = [0.02 * torch.randn(shape) for shape in BLOCK]
    opt = optgen.load(name)(params, **TIMED_SETTINGS.get(name, {}))
    times = []
    for _ in range(WARM_STEPS + TIMED_STEPS):
        grads = [torch.randn(shape) for shape in BLOCK]
        start = time.process_time()
        opt.step(grads)
        times.append(1e3 * (time.process_time() - start))
    times = sorted(times[WARM_STEPS:])
    state_bytes = sum(array.nbytes for state in opt.state for array in state.values())
    return times[TIMED_STEPS // 2], times[-2], state_bytes / sum(param.numel() for param in params)


def draw(curves: dict[str, dict[int, float]]) -> None:
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    panels = figure.subplots(1, len(PANELS), sharey=True)
    for axes, (title, names) in zip(panels, PANELS.items(), strict=True):
        for name in ("adamw", *names):
            style = {"color": "0.4", "linestyle": "--"} if name == "adamw" else {}
            axes.plot(list(curves[name]), list(curves[name].values()), label=name, **style)
        axes.set(title=title, xlabel="step", ylim=(1.5, 2.8))
        axes.legend(frameon=False, fontsize="small")
    panels[0].set(ylabel="validation loss (nats a byte)")
    figure.savefig(IMAGES / "matrices.png", dpi=110)


def main() -> None:
    torch.set_num_threads(1)
    print("| Rule | Rate | Loss | Upstream's | Step (ms) | Refresh (ms) | State |")
    print("| --- | ---: | ---: | ---: | ---: | ---: | ---: |")
    curves = {}
    for name, rate in RATES.items():
        curves[name] = language_model.train(name, "float32", STEPS, rate)
        theirs = ""
        if name in UPSTREAM_OF:
            theirs = f"{language_model.train(UPSTREAM_OF[name], 'float32', STEPS, rate)[STEPS]:.3f}"
        ordinary, slowest, state = costs(name)
        refresh = f"{slowest:.0f}" if slowest > 1.5 * ordinary else ""
        cells = (
            f"`{name}`",
            f"{rate:g}",
            f"{curves[name][STEPS]:.3f}",
            theirs,
            f"{ordinary:.0f}",
            refresh,
            f"{state:.1f}",
        )
        print("|", " | ".join(cells), "|", flush=True)
    draw(curves)


if __name__ == "__main__":
    main()
