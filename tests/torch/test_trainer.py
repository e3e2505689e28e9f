"""`configure_trainer`, on a tiny random model."""

import math
import os
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import LlamaConfig, LlamaForCausalLM, Seq2SeqTrainingArguments, Trainer, TrainerCallback

import optgen
from optgen.torch import configure_trainer

DATA = [
    {"input_ids": row, "labels": row} for row in torch.randint(32, (24, 8), generator=torch.Generator().manual_seed(0))
]
MUON = {"adamw_names": ["embed_tokens", "lm_head"]}
AVERAGING = [("schedule_free_adamw", {}), ("adamw", {"ema_decay": 0.5})]
averaging = pytest.mark.parametrize(("rule", "settings"), AVERAGING, ids=["schedule_free", "ema"])


def tiny_model():
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=2))


def make_trainer(folder, trainer_class=Trainer, callbacks=None, **arguments):
    usual = {"max_steps": 4, "per_device_train_batch_size": 2, "learning_rate": 0.02, "weight_decay": 0.1}
    usual |= {"max_grad_norm": 0.1, "logging_steps": 1, "save_strategy": "no", "report_to": "none"}
    args = Seq2SeqTrainingArguments(str(folder), use_cpu=True, disable_tqdm=True, **usual | arguments)
    return trainer_class(tiny_model(), args, train_dataset=DATA, eval_dataset=DATA[:4], callbacks=callbacks)


def trained(trainer, **keywords):
    trainer.train(**keywords)
    return trainer


def weights(trainer):
    return {name: param.detach().clone() for name, param in trainer.model.named_parameters()}


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def assert_same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "arguments",
    [
        {"gradient_accumulation_steps": 2, "warmup_steps": 1, "lr_scheduler_type": "cosine"},
        {"max_grad_norm": 0, "adam_beta2": 0.5, "adam_epsilon": 1e-3},
    ],
    ids=["accumulated", "unclipped"],
)
def test_adamw_follows_the_trainers_own_without_its_passes_over_the_gradients(tmp_path, arguments):
    expected = trained(make_trainer(tmp_path, **arguments))
    trainer = configure_trainer(make_trainer(tmp_path, **arguments), optgen.torch.AdamW)
    with mock.patch.object(trainer.accelerator, "clip_grad_norm_", side_effect=AssertionError):
        trainer.train()
    assert_close(weights(trainer), weights(expected))
    assert logged(trainer, "grad_norm") == pytest.approx(logged(expected, "grad_norm"), rel=1e-5)


def test_names_send_the_embedding_and_the_head_to_adamw(tmp_path):
    trainer = trained(configure_trainer(make_trainer(tmp_path, max_steps=1), "muon_adamw", **MUON))
    for name, param in trainer.model.named_parameters():
        assert any("exp_avg_sq" in key for key in trainer.optimizer.state[param]) == ("_proj" not in name), name


@pytest.mark.parametrize("decay", ["weight_decay", "weight_decay_factor"])
def test_a_decay_among_the_settings_spares_the_norms(tmp_path, decay):
    trainer = make_trainer(tmp_path, max_steps=1, weight_decay=0, learning_rate=1, max_grad_norm=1e-30)
    before = weights(trainer)
    configure_trainer(trainer, "adamw", **{decay: 0.5}).train()
    assert_close(weights(trainer), {name: x if "norm" in name else x / 2 for name, x in before.items()})


def test_the_trainer_clips_a_model_that_spans_devices(tmp_path):
    trainer = configure_trainer(make_trainer(tmp_path), "adamw")
    trainer.model.lm_head.to("meta")
    assert "max_grad_norm" not in trainer.create_optimizer().defaults


def test_a_group_may_be_empty(tmp_path):
    trainer = make_trainer(tmp_path, max_steps=1)
    trainer.model.requires_grad_(False).lm_head.requires_grad_(True)
    configure_trainer(trainer, "adamw").train()
    assert [group["param_names"] for group in trainer.optimizer.param_groups] == [["lm_head.weight"], []]


class SaveBeforeTheStep(TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, **kwargs):
        self.trainer.save_model(f"{args.output_dir}/before-{state.global_step + 1}")


@averaging
def test_everything_saved_holds_the_average_and_resumes_exactly(tmp_path, rule, settings):
    callback = SaveBeforeTheStep()
    trainer = make_trainer(tmp_path, callbacks=[callback], save_strategy="steps", save_steps=2)
    callback.trainer = configure_trainer(trainer, rule, **settings)
    trainer.train()
    trainer.save_model(tmp_path / "end")
    average = weights(trainer)
    for folder in ("checkpoint-4", "end"):
        assert_same(load_file(tmp_path / folder / "model.safetensors"), average)
    assert_same(*(load_file(tmp_path / folder / "model.safetensors") for folder in ("checkpoint-2", "before-3")))
    trainer.optimizer.train()
    last = weights(trainer)
    assert not torch.equal(last["lm_head.weight"], average["lm_head.weight"])

    # Neither saving, evaluating nor resuming moves the run from its path.
    for start in (None, str(tmp_path / "checkpoint-2")):
        other = configure_trainer(make_trainer(tmp_path, eval_strategy="steps", eval_steps=3), rule, **settings)
        assert_same(weights(trained(other, resume_from_checkpoint=start)), average)
        other.optimizer.train()
        assert_same(weights(other), last)


def test_a_run_resumes_from_torchs_adamw_and_clips_as_its_own_arguments_say(tmp_path):
    trained(make_trainer(tmp_path / "torch", save_strategy="steps", save_steps=2))
    trained(configure_trainer(make_trainer(tmp_path / "optgen", save_strategy="steps", save_steps=2), "adamw"))
    expected = make_trainer(tmp_path, max_grad_norm=0.5)
    expected.train(str(tmp_path / "torch/checkpoint-2"))
    for source in ("torch", "optgen"):
        trainer = configure_trainer(make_trainer(tmp_path, max_grad_norm=0.5), "adamw")
        trainer.train(str(tmp_path / source / "checkpoint-2"))
        assert_close(weights(trainer), weights(expected))


@averaging
def test_the_best_model_stays_loaded(tmp_path, rule, settings):
    class FirstIsBest(Trainer):
        def evaluate(self, *args, **kwargs):
            return super().evaluate(*args, **kwargs) | {"eval_loss": self.state.global_step}

    every_other = {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
    trainer = make_trainer(tmp_path, FirstIsBest, load_best_model_at_end=True, **every_other)
    configure_trainer(trainer, rule, **settings).train()
    best = load_file(tmp_path / "checkpoint-2/model.safetensors")
    trainer.evaluate()
    trainer.save_model(tmp_path / "end")
    assert_same(load_file(tmp_path / "end/model.safetensors"), best)
    trainer.args.learning_rate = 0
    assert_same(weights(trained(trainer)), best)


@pytest.mark.parametrize("fused", [False, True])
def test_a_grad_scaler_skips_an_overflow_and_the_norm_is_of_unscaled_gradients(tmp_path, fused):
    def run(trainer):
        # accelerate makes a scaler only where there is a GPU.
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1024)
        trainer.accelerator.native_amp = True
        factors = iter([1, math.inf, 1, 1])
        trainer.model.lm_head.weight.register_hook(lambda grad: grad * next(factors))
        with mock.patch.object(type(trainer.accelerator), "mixed_precision", "fp16"):
            return trained(trainer)

    expected = run(make_trainer(tmp_path, optim="adamw_torch_fused" if fused else "adamw_torch"))
    trainer = run(configure_trainer(make_trainer(tmp_path), "adamw", fused=fused))
    assert trainer.accelerator.scaler.get_scale() == 512
    assert_close(weights(trainer), weights(expected))
    norms, expected_norms = logged(trainer, "grad_norm"), logged(expected, "grad_norm")
    assert not math.isfinite(norms.pop(1))
    assert norms == pytest.approx(expected_norms[:1] + expected_norms[2:], rel=1e-5)


def test_faults_are_named(tmp_path):
    class OwnOptimizer(Trainer):
        def create_optimizer(self):
            return torch.optim.SGD(self.model.parameters())

    (tmp_path / "still.opt").write_text("optimizer still:\n    param -= grad\n")
    deepspeed, fsdp1 = make_trainer(tmp_path), make_trainer(tmp_path)
    deepspeed.is_deepspeed_enabled = fsdp1.is_fsdp_enabled = True
    fsdp1.accelerator = mock.Mock(**{"state.fsdp_plugin.fsdp_version": 1})
    for trainer, rule, settings, message in [
        (make_trainer(tmp_path), torch.optim.AdamW, {}, "takes a class of optgen.torch"),
        (make_trainer(tmp_path), "adamw", {"beta": 1}, "no setting `beta`"),
        (make_trainer(tmp_path), "rprop", {}, "rprop has no such setting"),
        (make_trainer(tmp_path), tmp_path / "still.opt", {}, "a hyper named `lr`"),
        (configure_trainer(make_trainer(tmp_path), "sgd"), "adamw", {}, "already has an optimizer"),
        (make_trainer(tmp_path, OwnOptimizer), "adamw", {}, "makes a SGD itself"),
        (deepspeed, "adamw", {}, "DeepSpeed"),
        (fsdp1, "adamw", {}, "FSDP1"),
        (tiny_model(), "adamw", {}, "takes a Trainer"),
    ]:
        with pytest.raises(optgen.Error, match=message):
            configure_trainer(trainer, rule, **settings).train()


def test_fsdp2_saves_the_average_and_resumes_exactly(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    world |= {"LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1", "PYTHONPATH": str(Path(__file__).parents[2])}
    ranks = [
        subprocess.Popen([sys.executable, __file__, tmp_path], env=os.environ | world | {"RANK": i, "LOCAL_RANK": i})
        for i in "01"
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def one_rank_of_fsdp2(folder):
    initialize = AcceleratorState.__init__

    def sharding_on_the_cpu_too(self, *args, fsdp_plugin=None, **kwargs):
        initialize(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            self.distributed_type = PartialState().distributed_type = DistributedType.FSDP
            self.fsdp_plugin = fsdp_plugin

    def run(kind, start=None, **arguments):
        config = {"version": 2, "state_dict_type": kind, "cpu_ram_efficient_loading": False}
        sharding = {"fsdp": True, "fsdp_config": config} if kind else {}
        trainer = make_trainer(folder / str(kind), **sharding, **arguments)
        configure_trainer(trainer, "adamw", ema_decay=0.5).train(start and str(folder / kind / start))
        whole = {name: x.full_tensor() if kind else x for name, x in weights(trainer).items()}
        return whole, logged(trainer, "grad_norm")

    expected, norms = run(None)
    AcceleratorState._reset_state()
    AcceleratorState.__init__ = sharding_on_the_cpu_too
    for kind in ("SHARDED_STATE_DICT", "FULL_STATE_DICT"):
        average, sharded_norms = run(kind, save_strategy="steps", save_steps=2, eval_strategy="steps", eval_steps=3)
        assert_close(average, expected)
        assert sharded_norms == pytest.approx(norms, rel=1e-5)
        assert_same(run(kind, "checkpoint-2")[0], average)
    assert_same(load_file(folder / kind / "checkpoint-4/model.safetensors"), average)


@pytest.mark.parametrize("arguments", [{}, {"gradient_accumulation_steps": 2, "gradient_checkpointing": True}])
def test_in_backward_gives_the_ordinary_run(tmp_path, arguments):
    ordinary, early = (
        trained(configure_trainer(make_trainer(tmp_path, max_grad_norm=0, **arguments), "adamw", in_backward=option))
        for option in (False, True)
    )
    assert_same(weights(early), weights(ordinary))
    early.model(**{name: row[None] for name, row in DATA[0].items()}).loss.backward()
    assert all(param.grad is None for param in early.model.parameters())


def test_in_backward_refuses_the_trainers_clipping(tmp_path):
    with pytest.raises(optgen.Error, match="max_grad_norm=0"):
        configure_trainer(make_trainer(tmp_path), "adamw", in_backward=True).train()


def test_a_combination_gets_the_names_and_the_decay_groups(tmp_path):
    shared = {"betas": (0.9, 0.95), "adjust_lr_fn": "match_rms_adamw", "eps": 1e-8}
    routed = configure_trainer(make_trainer(tmp_path), "route(muon, adamw)", rest_names=MUON["adamw_names"], **shared)
    expected = configure_trainer(make_trainer(tmp_path), "muon_adamw", **MUON, **shared)
    assert_close(weights(trained(routed)), weights(trained(expected)))


if __name__ == "__main__":
    one_rank_of_fsdp2(Path(sys.argv[1]))
    # A thread of gloo aborts the process if it frees a tensor while Python shuts down. The device mesh keeps those
    # threads alive even after destroy_process_group, so a rank whose checks have all passed skips the shutdown.
    torch.distributed.barrier()
    os._exit(0)
