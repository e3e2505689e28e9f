"""Muon on a mixture of experts, whose weights are stacks of matrices."""

import pytest
import torch

import optgen
import optgen.torch


def test_a_step_on_qwen3_moe_is_muon_on_each_expert():
    transformers = pytest.importorskip("transformers")
    config = transformers.Qwen3MoeConfig(
        vocab_size=32,
        hidden_size=16,
        moe_intermediate_size=6,
        num_experts=4,
        num_experts_per_tok=2,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        experts_implementation="eager",
    )
    torch.manual_seed(0)
    model, tokens = transformers.Qwen3MoeForCausalLM(config), torch.randint(32, (4, 24))
    model(tokens, labels=tokens).loss.backward()
    with pytest.raises(optgen.Error, match=r"`stacked` .* `stacked_names`\. .*experts.gate_up_proj"):
        optgen.torch.MuonAdamW(model.named_parameters())

    stacks = [param for param in model.parameters() if param.ndim == 3]
    ours, torchs = ([torch.nn.Parameter(matrix.clone()) for s in stacks for matrix in s.detach()] for _ in range(2))
    for one, other, grad in zip(ours, torchs, (grad for stack in stacks for grad in stack.grad), strict=True):
        assert grad.any()
        one.grad = other.grad = grad
    settings = {"lr": 0.1, "adjust_lr_fn": "match_rms_adamw"}
    optgen.torch.Muon(ours, **settings).step()
    torch.optim.Muon(torchs, **settings).step()
    names = {"stacked_names": ["experts"], "adamw_names": ["embed", "lm_head"]}
    optgen.torch.MuonAdamW(model.named_parameters(), **settings, **names).step()

    experts = [matrix for stack in stacks for matrix in stack]
    assert len(experts) == 8
    torch.testing.assert_close(experts, ours, rtol=0, atol=1e-5)
    torch.testing.assert_close(
        experts, torchs, rtol=0, atol=4e-3
    )  # torch iterates in bfloat16; the steps are near 0.02


@pytest.mark.parametrize("name", ["Muon", "MuonAdamW", "NorMuon"])
def test_a_group_says_what_its_tensors_are(name):
    cls = getattr(optgen.torch, name)
    stack, kernel, window = (torch.nn.Parameter(torch.zeros(shape)) for shape in [(2, 8, 8), (2, 8, 8), (4, 2, 3, 3)])
    opt = cls([{"params": [stack], "stacked": True}, {"params": [kernel], "stacked": False}, {"params": [window]}])
    assert not {"stacked", "stacked_names", "output_axis"} & set(opt.param_groups[2])
    unclear = torch.nn.Parameter(torch.zeros(2, 8, 8))
    opt.add_param_group({"params": [unclear]})
    for param in (stack, kernel, window, unclear):
        param.grad = torch.ones_like(param)
    with pytest.raises(ValueError, match=r"`stacked` .* `stacked_names`"):
        opt.step()
    assert not stack.any()
    opt.param_groups[3]["stacked"] = True
    opt.step()
    assert torch.equal(unclear, stack)
    assert not torch.allclose(kernel, stack)
