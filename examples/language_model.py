"""Trains a small byte-level transformer on Python's reference manual, to compare optimizers and precisions.

Every run has the same first weights and the same batches. A run is OPTIMIZER:PRECISION, where the optimizer is a name
from optgen's catalogue, torch_adamw, torch_muon, or pytorch_optimizer's upstream_soap or upstream_shampoo.

    python examples/language_model.py adamw:float32 adamw:bfloat16 adamw:int8 torch_adamw:bfloat16 --plot losses.png
    python examples/language_model.py muon_adamw:float32 torch_muon:float32 soap:float32 upstream_soap:float32
"""

import argparse
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional

import optgen

WIDTH, HEADS, LAYERS, CONTEXT, BATCH = 64, 4, 2, 64, 16
BETAS, WEIGHT_DECAY = (0.9, 0.999), 0.1
EVALUATIONS = 20

# The model's dtype, and the optimizer's settings.
PRECISIONS = {
    "float32": (torch.float32, {}),
    "bfloat16": (torch.bfloat16, {}),
    "int8": (torch.bfloat16, {"state_dtype": "int8"}),
    "master": (torch.bfloat16, {"state_dtype": "float32", "master_weights": True}),
}

# Every other rule has its defaults. Those that follow Muon leave the embeddings and the head to AdamW.
HIDDEN_ONLY = {"adamw_names": ["embed", "head"]}
SETTINGS = {
    "adamw": {"betas": BETAS},
    "muon_adamw": {"betas": BETAS, **HIDDEN_ONLY},
    "adamuon": HIDDEN_ONLY,
    "dion": {"rank": WIDTH // 2, **HIDDEN_ONLY},
    "scion": HIDDEN_ONLY,
    "soap": {},
    "kl_soap": {},
    "shampoo": {
        "betas": (0.9, 0.95),
        "graft_type": "rmsprop",
        "preconditioning_compute_steps": 10,
        "moving_average_for_momentum": True,
        "decoupled_weight_decay": True,
        "use_adamw": False,
    },
    "splus": {"nonstandard_constant": 0.01, "inverse_steps": 20},
    "psgd_kron": {},
    "galore": {"rank": WIDTH // 4, **HIDDEN_ONLY},
    "apollo": {"rank": WIDTH // 4, "scale_type": "channel", **HIDDEN_ONLY},
}
# The other packages' optimizers, and the rule whose settings each has.
UPSTREAMS = {"torch_adamw": "adamw", "torch_muon": "muon_adamw", "upstream_soap": "soap", "upstream_shampoo": "shampoo"}


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH, bias=False))
        self.merge = nn.Linear(WIDTH, WIDTH, bias=False)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.attend(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed_byte = nn.Embedding(256, WIDTH)
        self.embed_position = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH))
        self.head = nn.Linear(WIDTH, 256)
        for table in (self.embed_byte, self.embed_position):
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        """The loss of predicting each byte of each window from those before it, in nats."""
        logits = self.head(self.blocks(self.embed_byte(windows[:, :-1]) + self.embed_position.weight))
        return functional.cross_entropy(logits.float().flatten(0, 1), windows[:, 1:].flatten())


def read_text() -> tuple[torch.Tensor, torch.Tensor]:
    """Returns bytes to train on, and every twentieth paragraph to validate on. A repeated paragraph counts once."""
    paragraphs = list(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
    parts = [text for index, text in enumerate(paragraphs) if index % 20], paragraphs[::20]
    training, validation = (torch.tensor(list("\n\n".join(part).encode())) for part in parts)
    return training, validation


def make_optimizers(name: str, model: nn.Module, overrides: dict) -> list[torch.optim.Optimizer]:
    params = dict(model.named_parameters())
    rule = UPSTREAMS.get(name, name)
    settings = ({"weight_decay": WEIGHT_DECAY} | SETTINGS[rule] if rule in SETTINGS else {}) | overrides
    if name == "torch_adamw":
        return [torch.optim.AdamW(params.items(), **settings)]
    if name == "torch_muon":
        hidden = {key: params.pop(key) for key in list(params) if "blocks" in key and params[key].ndim == 2}
        shared = {"lr": settings["lr"], "weight_decay": WEIGHT_DECAY}
        return [
            torch.optim.Muon(hidden.items(), adjust_lr_fn="match_rms_adamw", **shared),
            torch.optim.AdamW(params.items(), betas=BETAS, **shared),
        ]
    if name in UPSTREAMS:
        from pytorch_optimizer import SOAP, ScalableShampoo

        if rule == "soap":
            return [SOAP(params.values(), **settings)]
        settings |= {"graft_type": 3, "shape_interpretation": False}  # RMSprop, and no merging of small matrices
        return [ScalableShampoo(params.values(), **settings)]
    return [optgen.torch.load(name)(params.items(), **settings)]


def train(name: str, precision: str, steps: int, lr: float, seed: int = 0) -> dict[int, float]:
    """Returns the validation loss by step."""
    dtype, settings = PRECISIONS[precision]
    torch.manual_seed(seed)
    model = Transformer().to(dtype)
    optimizers = make_optimizers(name, model, {"lr": lr, **settings})
    warmup = steps // 20 + 1
    schedulers = [
        torch.optim.lr_scheduler.LambdaLR(opt, lambda done: min((done + 1) / warmup, 1 - done / steps))
        for opt in optimizers
    ]
    training, validation = read_text()
    windows, held_out = training.unfold(0, CONTEXT + 1, 1), validation.unfold(0, CONTEXT + 1, CONTEXT)
    losses = {}
    for step, starts in enumerate(torch.randint(len(windows), (steps, BATCH)), 1):
        model.zero_grad()
        model(windows[starts]).backward()
        for opt, scheduler in zip(optimizers, schedulers, strict=True):
            opt.step()
            scheduler.step()
        if step == steps or step % max(steps // EVALUATIONS, 10) == 0:
            with torch.no_grad():
                losses[step] = model(held_out).item()
    return losses


def plot(curves: dict[str, dict[int, float]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    absolute, relative = figure.subplots(1, 2)
    first, baseline = next(iter(curves.items()))
    for run, losses in curves.items():
        absolute.plot(list(losses), list(losses.values()), label=run)
        relative.plot(list(losses), [100 * (loss / baseline[step] - 1) for step, loss in losses.items()])
    relative.axhspan(-1, 1, color="0.92", zorder=0)
    absolute.set(xlabel="step", ylabel="validation loss (nats a byte)")
    relative.set(xlabel="step", ylabel=f"% above {first}")
    absolute.legend(frameon=False)
    figure.savefig(path, dpi=120)


def main(arguments: list[str] | None = None) -> dict[str, dict[int, float]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", metavar="OPTIMIZER:PRECISION", help=f"precisions: {', '.join(PRECISIONS)}")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--lr", type=float, default=3e-3, help="the peak: it warms up, then falls linearly to zero")
    parser.add_argument("--seed", type=int, default=0, help="of the first weights and the batches")
    parser.add_argument("--plot", metavar="FILE", help="draws the losses, and their distance from the first run's")
    options = parser.parse_args(arguments)
    runs = {run: run.rpartition(":")[::2] for run in options.runs}
    for run, (name, precision) in runs.items():
        if not name or precision not in PRECISIONS:
            parser.error(f"{run} is not OPTIMIZER:PRECISION with one of {', '.join(PRECISIONS)}")
        if name in UPSTREAMS and PRECISIONS[precision][1]:
            parser.error(f"{run}: other packages' optimizers have float32 and bfloat16 only")

    curves = {}
    for run, (name, precision) in runs.items():
        curves[run] = train(name, precision, options.steps, options.lr, options.seed)
        print(f"{run:<24} validation loss {curves[run][options.steps]:.4f}", flush=True)
    if options.plot:
        plot(curves, options.plot)
    return curves


if __name__ == "__main__":
    main()
