"""State that the user loads, fills in, replaces or removes is the state that the next step starts from."""

import os
import stat

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import optgen
from tests.support import released_runs
from tests.support.rules import BACKENDS, contents, normal, rule

SGD, AdamW = optgen.load("sgd"), optgen.load("adamw")
Totals = rule("hyper first = 3\nstate total = first\nstate anchor = param\ntotal += grad\nparam = anchor + total")
ONES = [np.ones(2)]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("skipped", [0, 2])
@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda state: None, [14, 24]),
        (lambda state: state["total"].fill(5), [16, 26]),
        (lambda state: state["total"].fill(0), [11, 21]),
        (lambda state: state["total"].put(0, 5), [16, 24]),
        (lambda state: state["anchor"].put(1, 0), [14, 4]),
        (lambda state: state.update(total=np.full(2, 7, "f4")), [18, 28]),
        (lambda state: state.update({"total": np.zeros(2), "total.initialized": 1}), [11, 21]),
    ],
)
def test_state_that_is_filled_in_before_it_starts_is_kept(backend, skipped, edit, expected):
    opt = Totals([np.zeros(2)], backend=backend)
    for _ in range(skipped):
        opt.step(ONES, update_signal=False)
    opt.params[0][...] = 10, 20
    edit(opt.state[0])
    opt.step(ONES, update_signal=True)
    assert opt.params[0].tolist() == expected


def test_jax_state_that_is_filled_in_is_kept():
    opt = Totals([jnp.zeros(2)])
    opt.state[0]["total"] = opt.state[0]["total"].at[0].set(5)
    opt.step([jnp.ones(2)])
    assert opt.params[0].tolist() == [6, 4]


def test_the_models_state_and_a_lazy_tables_can_be_filled_in():
    prodigy = optgen.load("prodigy")([np.ones(2)], backend="numpy")
    prodigy.model_state["d"][...] = prodigy.model_state["d_max"][...] = 0.5
    prodigy.step(ONES)
    assert prodigy.model_state["d"] == 0.5
    table = optgen.load("tpu_adagrad")([np.zeros((3, 1), "f4")], initial_accumulator=2, backend="cpu")
    table.state[0]["accumulators"][:1] = 7
    table.step([optgen.Rows(np.array([2]), np.ones((1, 1), "f4"))])
    assert table.state[0]["accumulators"].ravel().tolist() == [7, 2, 3]


@pytest.mark.parametrize("filled", [None, 0, 5])
@pytest.mark.parametrize(("first", "second"), [(None, None), (None, "int8"), ("int8", "bfloat16"), ("int8", "int8")])
def test_whether_a_state_has_started_survives_a_file_and_another_format(tmp_path, filled, first, second):
    Decaying = rule("state m = 2 * grad\nm = 0.5 * m + 0.5 * grad\nparam += m")
    saved, resumed = (Decaying([np.zeros((1, 32), "f4")], state_dtype=d, backend="numpy") for d in (first, second))
    if filled is not None:
        saved.state[0]["m"] = np.full((1, 32), filled, "f4")
    saved.save(tmp_path / "file")
    resumed.restore(tmp_path / "file")
    resumed.step([np.ones((1, 32), "f4")])
    assert (resumed.params[0] == (1.5 if filled is None else 0.5 * filled + 0.5)).all()


def test_a_state_dict_that_is_filled_in_loads_as_it_is():
    opt = Totals([np.zeros(2)], backend="numpy")
    saved = opt.state_dict()
    saved["state"][0]["total"][0] = 5
    opt.load_state_dict(saved)
    opt.step(ONES)
    assert opt.params[0].tolist() == [6, 4]


def test_a_state_that_a_checkpoint_has_put_back_starts_again_in_every_row():
    opt = optgen.load("tpu_adagrad")([np.zeros((2, 1), "f4")], initial_accumulator=2, backend="cpu")
    for _ in range(3):
        opt.step([optgen.Rows(np.array([0]), np.ones((1, 1), "f4"))])
    del opt.state[0]["accumulators"]
    opt.state_dict()
    opt.step([optgen.Rows(np.array([0]), np.ones((1, 1), "f4"))])
    assert opt.state[0]["accumulators"].ravel().tolist() == [3, 2]


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
def test_a_state_that_is_zeroed_with_its_flag_starts_again_in_every_row(backend):
    opt = optgen.load("tpu_adagrad")([np.zeros((2, 1), "f4")], initial_accumulator=2, backend=backend)
    for _ in range(3):
        opt.step([optgen.Rows(np.array([0]), np.ones((1, 1), "f4"))])
    for array in opt.state[0].values():
        array[...] = 0
    opt.step([optgen.Rows(np.array([0]), np.ones((1, 1), "f4"))])
    assert opt.state[0]["accumulators"].ravel().tolist() == [3, 2]


def test_a_tensors_state_can_be_replaced_or_removed_whole():
    opt = AdamW({name: np.ones(2) for name in "abc"}, backend="cpu")
    grads = dict.fromkeys("abc", ONES[0])
    opt.step(grads)
    mine = opt.state["a"] = opt.state_dict()["state"][0] | {"step": 10}
    del opt.state["b"]
    opt.step(grads)
    assert [opt.state[name]["step"] for name in "abc"] == [11, 1, 2]
    assert opt.state["a"] is mine
    opt.state["d"] = {}
    with pytest.raises(optgen.ArrayError, match="'d' is in the state but not in the params"):
        opt.step(grads)


def test_codes_that_were_cast_to_floats_are_refused():
    opt = AdamW(normal((2, 64)), state_dtype="int8", backend="numpy")
    opt.step(normal((2, 64)))
    opt.state[0]["exp_avg"] = opt.state[0]["exp_avg"].astype("f4")
    with pytest.raises(optgen.ArrayError, match="8-bit codes that have been cast to float32"):
        opt.step(normal((2, 64)))


def test_clearing_the_state_during_evaluation_keeps_the_training_weights():
    opt = SGD([np.zeros(2)], lr=1, ema_decay=0.5, backend="numpy")
    opt.step(ONES)
    opt.eval()
    opt.state[0].clear()
    assert opt.state_dict()["state"][0]["param.training"].tolist() == [-1, -1]
    opt.train()
    assert opt.params[0].tolist() == [-1, -1]


def test_no_step_runs_on_the_evaluation_weights_though_their_mark_is_removed():
    opt = SGD([np.zeros(2)], lr=1, ema_decay=0.5, backend="numpy")
    opt.step(ONES)
    opt.eval()
    del opt.state[0]["param.training"]
    with pytest.raises(optgen.UsageError, match=r"call train\(\)"):
        opt.step(ONES)


def test_a_deleted_setting_returns_to_its_default():
    opt = SGD([np.zeros(2)], lr=1, max_grad_norm=0, backend="numpy")
    opt.step(ONES)
    del opt.groups[0]["max_grad_norm"], opt.groups[0]["lr"], opt.groups[0]["seed"]
    opt.step(ONES)
    assert opt.params[0].tolist() == [-1e-3] * 2


@pytest.mark.parametrize(
    "setting", [{"max_grad_norm": 2.0}, {"gradient_clipping_limits": (-1.0, 1.0)}, {"skip_nonfinite": True}]
)
def test_a_step_option_holds_if_the_checkpoint_or_the_optimizer_has_it(setting):
    for theirs, mine in ((setting, {}), ({}, setting)):
        opt = SGD(normal(2), **mine)
        opt.load_state_dict(SGD(normal(2), **theirs).state_dict())
        assert opt.groups[0].items() >= setting.items()


def test_every_damaged_byte_of_a_file_is_refused_or_harmless(tmp_path):
    opt, path = AdamW(normal(3), backend="numpy"), tmp_path / "file"
    opt.step(normal(3))
    opt.save(path)
    whole, before = path.read_bytes(), (contents(opt), dict(opt.groups[0]), opt.calls)
    refused = 0
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        try:
            opt.restore(path)
        except optgen.CheckpointError:
            refused += 1
        assert (contents(opt), opt.groups[0], opt.calls) == before
    assert refused >= len(whole) - len("optgen.crc32")


def test_a_new_file_follows_the_umask_and_an_old_one_keeps_its_mode(tmp_path):
    opt, path = AdamW(normal(3)), tmp_path / "file"
    usual = os.umask(0o027)
    try:
        opt.save(path)
        assert stat.S_IMODE(path.stat().st_mode) == 0o640
        path.chmod(0o604)
        opt.save(path)
    finally:
        os.umask(usual)
    assert stat.S_IMODE(path.stat().st_mode) == 0o604


@pytest.mark.parametrize("run", released_runs.RUNS)
def test_a_file_of_release_0_1_0_goes_on_as_it_did_there(run):
    record, steps = torch.load(released_runs.CORE_FILES / f"{run}.pt"), released_runs.RUNS[run][3]
    _, opt = released_runs.make(run, record["weights"], is_torch=False)
    opt.restore(released_runs.CORE_FILES / f"{run}.safetensors")
    opt.train()
    torch.testing.assert_close(released_runs.advance(opt, range(steps, steps + 2)), record["later"])


@pytest.mark.filterwarnings("error")
def test_a_name_pattern_that_matches_no_tensor_gets_a_warning():
    MuonAdamW, params = optgen.load("muon_adamw"), {"embed.weight": np.ones((2, 2)), "head.weight": np.ones((2, 2))}
    MuonAdamW(params, adamw_names=["embed"], groups=[{"params": ["head.weight"], "lr": 0.1}])
    with pytest.warns(UserWarning, match="'lm_head' in `adamw_names` matches no parameter's name") as caught:
        MuonAdamW(params, adamw_names=["embed", "lm_head"])
    assert [warning.filename for warning in caught] == [__file__]
    rule('option frozen = ["bias"]\nif not named(frozen):\n    param -= grad')(params)
