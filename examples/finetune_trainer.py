"""Fine-tunes distilgpt2 on Python's manual with the Hugging Face Trainer, with torch's AdamW and with optgen's.

The optgen run stops half way and resumes from its checkpoint. The two loss curves are printed side by side, and then
the time of a whole training step.

    python examples/finetune_trainer.py [--steps 40] [--batch 4] [--length 64]
"""

import argparse
import statistics
import tempfile
import time
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments

import optgen

MODEL = "distilbert/distilgpt2"


class Clock(TrainerCallback):
    """Times each step, and can save and stop after one."""

    def __init__(self, stop_after: int | None = None) -> None:
        self.stop_after = stop_after
        self.seconds: list[float] = []

    def on_step_begin(self, args, state, control, **kwargs):
        self.start = time.perf_counter()

    def on_step_end(self, args, state, control, **kwargs):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - self.start)
        if state.global_step == self.stop_after:
            control.should_save = control.should_training_stop = True


def examples(count: int, length: int) -> list[dict[str, torch.Tensor]]:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    ids = tokenizer("\n".join(topics.values()), truncation=True, max_length=count * length, return_tensors="pt")
    return [{"input_ids": row, "labels": row} for row in ids["input_ids"][0].split(length) if len(row) == length]


def train(
    data, steps: int, batch: int, folder: str, clock: Clock, use_optgen: bool, resume: bool = False
) -> list[float]:
    arguments = TrainingArguments(
        folder,
        max_steps=steps,
        per_device_train_batch_size=batch,
        learning_rate=5e-5,
        weight_decay=0.01,
        warmup_steps=steps // 4,
        max_grad_norm=1.0,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        dataloader_pin_memory=torch.cuda.is_available(),
    )
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    trainer = Trainer(model, arguments, train_dataset=data, callbacks=[clock])
    if use_optgen:
        optgen.torch.configure_trainer(trainer, optgen.torch.AdamW)
    trainer.train(resume_from_checkpoint=resume)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def compare(steps: int, batch: int, length: int) -> dict[str, tuple[list[float], float]]:
    """For each optimizer, the losses and the median seconds of a step."""
    data = examples(steps * batch, length)
    theirs, first, second = Clock(), Clock(stop_after=steps // 2), Clock()
    with tempfile.TemporaryDirectory() as folder:
        expected = train(data, steps, batch, folder, theirs, use_optgen=False)
        train(data, steps, batch, folder, first, use_optgen=True)
        losses = train(data, steps, batch, folder, second, use_optgen=True, resume=True)
    return {
        "torch": (expected, statistics.median(theirs.seconds)),
        "optgen": (losses, statistics.median(first.seconds + second.seconds)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name, default in (("steps", 40), ("batch", 4), ("length", 64)):
        parser.add_argument(f"--{name}", type=int, default=default)
    (expected, theirs), (losses, ours) = compare(**vars(parser.parse_args())).values()
    print("step   torch  optgen")
    for step, (a, b) in enumerate(zip(expected, losses, strict=True), 1):
        print(f"{step:4} {a:7.4f} {b:7.4f}")
    print(f"a whole step: torch {1e3 * theirs:.0f} ms, optgen {1e3 * ours:.0f} ms ({theirs / ours:.2f}x)")


if __name__ == "__main__":
    main()
