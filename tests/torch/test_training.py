"""The examples, shortened."""

import runpy
from pathlib import Path

import pytest
import torch

import optgen

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_trainer_stops_resumes_and_follows_torchs_loss_curve():
    compare = runpy.run_path(str(EXAMPLES / "finetune_trainer.py"))["compare"]
    (expected, _), (losses, _) = compare(steps=4, batch=1, length=16).values()
    assert len(losses) == 4
    assert losses == pytest.approx(expected, abs=2e-4)


@pytest.mark.filterwarnings("ignore")
def test_lightning_in_mixed_precision_with_clipping_follows_torch():
    train = runpy.run_path(str(EXAMPLES / "lightning_model.py"))["train"]
    losses, expected = (train(cls, epochs=2) for cls in (optgen.torch.AdamW, torch.optim.AdamW))
    assert len(losses) == 32
    assert losses[-1] < losses[0] / 2
    assert losses == pytest.approx(expected, rel=2**-7)  # the forward pass rounds to bfloat16
