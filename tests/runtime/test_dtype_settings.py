"""A library's own dtype stands for its name in `state_dtype` and `matmul_dtype`."""

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

import optgen
from tests.support.torch_steps import make_params, run, through_a_file

BFLOAT16 = [torch.bfloat16, jnp.bfloat16, ml_dtypes.bfloat16, np.dtype(ml_dtypes.bfloat16)]


@pytest.mark.parametrize("dtype", BFLOAT16, ids=str)
def test_the_core_and_its_checkpoints(dtype, tmp_path):
    opt = optgen.load("muon")([np.ones((2, 3), np.float32)], state_dtype=dtype, matmul_dtype=dtype, backend="numpy")
    assert (opt.groups[0]["state_dtype"], opt.groups[0]["matmul_dtype"]) == ("bfloat16", "bfloat16")
    opt.groups[0]["state_dtype"] = dtype
    opt.step([np.ones((2, 3), np.float32)])
    opt.save(tmp_path / "saved")
    opt.restore(tmp_path / "saved")
    assert opt.state[0]["momentum_buffer"].dtype == ml_dtypes.bfloat16


@pytest.mark.parametrize("dtype", BFLOAT16, ids=str)
def test_torch_s_groups_hold_names_that_load_safely(dtype):
    def made():
        first, second, third = make_params([(4, 32)] * 3, torch.float32)
        groups = [{"params": [first]}, {"params": [second], "state_dtype": torch.int8}, {"params": [third]}]
        opt = optgen.torch.AdamW(groups, state_dtype=dtype, backend="numpy")
        opt.param_groups[2]["state_dtype"] = np.float32
        return opt

    saved, resumed = through_a_file(run(made(), 1).state_dict()), made()
    assert [group["state_dtype"] for group in saved["param_groups"]] == ["bfloat16", "int8", "float32"]
    resumed.load_state_dict(saved)
    dtypes = [state["exp_avg"].dtype for state in run(resumed, 1).state.values()]
    assert dtypes == [torch.bfloat16, torch.int8, torch.float32]


def test_optax_takes_jax_s_dtypes():
    state = optgen.optax.adamw(0.1, state_dtype=jnp.bfloat16).init(jnp.ones(3))
    assert state.tensors["nu"].dtype == jnp.bfloat16


@pytest.mark.parametrize("dtype", [torch.float16, np.complex64, np.floating, np.ndarray, float, torch.ones(1)], ids=str)
def test_any_other_is_refused(dtype):
    with pytest.raises(optgen.SettingError, match="`state_dtype` must be one of"):
        optgen.load("adam")([np.ones(3)], state_dtype=dtype)
