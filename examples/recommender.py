"""Trains a click model on synthetic data: FTRL on the embedding tables, and AdamW on the rest.

The tables have sparse gradients, so a step touches only the rows in its batch. An item is a bag of tags, and the tags'
gradient stays pooled: it has a row for each item, not for each tag. FTRL's L1 term leaves the rows of ids that have
told it little at exactly zero, and a server need not store those.

    python examples/recommender.py
"""

import torch
from torch import nn

import optgen

USERS, TAGS, WIDTH = 20_000, 5_000, 8
BATCH, MOST_TAGS = 512, 4


class ClickModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tables = nn.ModuleDict(
            {
                "users": nn.Embedding(USERS, WIDTH, sparse=True),
                "tags": optgen.torch.EmbeddingBag(TAGS, WIDTH, mode="sum", sparse=True),
            }
        )
        self.head = nn.Sequential(nn.Linear(2 * WIDTH, 32), nn.Tanh(), nn.Linear(32, 1))
        for table in self.tables.parameters():
            nn.init.zeros_(table)  # FTRL derives the weights from its state, which starts at zero

    def forward(self, users: torch.Tensor, tags: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        features = [self.tables["users"](users), self.tables["tags"](tags, offsets)]
        return self.head(torch.cat(features, dim=1)).squeeze(1)


def clicks(steps: int):
    """Yields batches with a few very common ids. A click depends on the user's eagerness and the tags' appeal."""
    eagerness, appeal = 1.5 * torch.randn(USERS), torch.randn(TAGS, 1)
    for _ in range(steps):
        lengths = torch.randint(1, MOST_TAGS + 1, (BATCH,))
        users, tags = (
            (rows ** torch.rand(count)).long() - 1 for rows, count in ((USERS, BATCH), (TAGS, int(lengths.sum())))
        )
        offsets = lengths.cumsum(0) - lengths
        odds = eagerness[users] + nn.functional.embedding_bag(tags, appeal, offsets, mode="sum").squeeze(1)
        yield (users, tags, offsets), torch.bernoulli(torch.sigmoid(odds))


def main(steps: int = 500, backend: str | None = None) -> tuple[list[float], float]:
    """Returns each batch's loss, taken before training on it, and the share of table rows that are not zero."""
    torch.manual_seed(0)
    model = ClickModel()
    optimizers = [
        optgen.torch.TpuFtrl(model.tables.parameters(), lr=0.3, l1=1.5, backend=backend),
        optgen.torch.AdamW(model.head.parameters(), lr=3e-3, backend=backend),
    ]
    losses = []
    for step, (ids, clicked) in enumerate(clicks(steps), 1):
        # The loss is summed, so that a row's gradient, and so the meaning of l1, does not depend on the batch size.
        loss = nn.functional.binary_cross_entropy_with_logits(model(*ids), clicked, reduction="sum")
        model.zero_grad()
        loss.backward()
        for opt in optimizers:
            opt.step()
        losses.append(loss.item() / BATCH)
        if step % 100 == 0:
            print(f"step {step}: loss {sum(losses[-100:]) / 100:.3f}")

    used = sum(int(table.any(dim=1).sum()) for table in model.tables.parameters()) / (USERS + TAGS)
    print(f"{used:.0%} of the table rows are not zero")
    return losses, used


if __name__ == "__main__":
    main()
