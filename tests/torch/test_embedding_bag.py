"""optgen.torch.EmbeddingBag, beside nn.EmbeddingBag. Most values are small whole numbers, so that sums are exact."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import optgen
from optgen.runtime.libraries.torch_pooled import PooledGradient

IDS, OFFSETS = torch.tensor([1, 2, 4, 5, 4, 3, 2, 9]), torch.tensor([0, 0, 4, 5, 8])


def twins(device="cpu", **options):
    torch.manual_seed(0)
    theirs = nn.EmbeddingBag(10, 3, **{"sparse": True, "mode": "sum"} | options, device=device)
    ours = optgen.torch.EmbeddingBag(10, 3, **{"sparse": True, "mode": "sum"} | options, device=device)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def loss_of(table, *arguments):
    pooled = table(*arguments or (IDS, OFFSETS))
    return (pooled * torch.arange(1, pooled.numel() + 1, device=pooled.device).view_as(pooled)).sum()


def is_pooled(table):
    return table.weight.grad.bags() is not None


def assert_same_step(ours, theirs, **settings):
    """Under a lazy rule with weight decay, so that touching a row too many would show."""
    for table in (ours, theirs):
        optgen.torch.RowwiseAdagrad(table.parameters(), lr=0.5, weight_decay=0.1, **settings).step()
    torch.testing.assert_close(ours.weight, theirs.weight)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("mode", ["sum", "mean", "weighted"])
@pytest.mark.parametrize("padding_idx", [None, 4, -1])
@pytest.mark.parametrize("form", ["offsets", "last offset", "2-D", "int32", "no ids"])
def test_the_output_and_the_gradients_are_torchs(device, mode, padding_idx, form):
    ids, offsets = {
        "2-D": (IDS.view(2, 4).T, None),
        "int32": (IDS.int(), OFFSETS.int()),
        "no ids": (IDS[:0], OFFSETS[:2]),
    }.get(form, (IDS, OFFSETS))
    options = {"padding_idx": padding_idx, "include_last_offset": form in ("last offset", "2-D")}
    tables, results = twins(device, mode=mode.replace("weighted", "sum"), **options), []
    for table in tables:
        weights = (ids - 2.5).to(device).requires_grad_() if mode == "weighted" else None
        loss = loss_of(table, ids.to(device), None if offsets is None else offsets.to(device), weights)
        loss.backward()
        results.append((loss, weights is not None and weights.grad))
    torch.testing.assert_close(*results)
    assert_same_step(*tables)
    assert is_pooled(tables[0])
    torch.testing.assert_close(*(table.weight.grad.to_dense() for table in tables))


@pytest.mark.parametrize("settings", [{}, {"max_grad_norm": 0.1}], ids=str)
def test_a_table_used_twice_and_accumulated_stays_pooled(settings):
    for table in (tables := twins()):
        (loss_of(table) + loss_of(table, IDS.view(2, 4), None, IDS.view(2, 4) / 2)).backward()
        loss_of(table, IDS[:3].int(), OFFSETS[:1].int()).backward()
    assert_same_step(*tables, **settings)
    assert is_pooled(tables[0])


@pytest.mark.parametrize("owner", ["model", "optimizer", "foreach"])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_zero_grad_forgets_the_bags(owner, set_to_none):
    for table in (tables := twins()):
        loss_of(table).backward()
        zeroed = table if owner == "model" else torch.optim.SGD(table.parameters(), foreach=owner == "foreach")
        zeroed.zero_grad(set_to_none)
        if not set_to_none:
            optgen.torch.SparseAdam(table.parameters()).step()
        loss_of(table, IDS[:2], OFFSETS[:1]).backward()
    assert_same_step(*tables)
    assert is_pooled(tables[0])


def test_the_inputs_and_the_outputs_gradient_may_be_reused_before_the_step():
    for table in (tables := twins()):
        given = IDS.clone(), OFFSETS.clone(), torch.ones(8), torch.ones(5, 3)
        table(*given[:3]).relu_().backward(given[3])
        for tensor in given if table is tables[0] else ():
            tensor.zero_()
    assert_same_step(*tables)


@pytest.mark.parametrize("dense_comes", ["first", "last", "together"])
def test_a_tied_weight_gets_the_dense_sum(dense_comes):
    for table in (tables := twins()):
        losses = [loss_of(table), table.weight.square().sum()]
        for loss in {"first": losses[::-1], "last": losses, "together": [sum(losses)]}[dense_comes]:
            loss.backward()
        loss_of(table).backward()
        assert not table.weight.grad.is_sparse
    assert_same_step(*tables)


EDITS = {
    "mul_": lambda grad: grad.mul_(3),
    "data": lambda grad: grad.data.div_(4),
    "alias": lambda grad: grad.detach().neg_(),
    "values": lambda grad: grad._values().clamp_(max=2),
    "foreach": lambda grad: torch._foreach_mul_([grad], 0.5),
    "add_": lambda grad: grad.add_(grad, alpha=2),
    "copies": lambda grad: [x.zero_() for x in (grad.clone(), copy.deepcopy(grad), pickle.loads(pickle.dumps(grad)))],
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_of_the_gradient_reaches_the_step(edit):
    for table in (tables := twins()):
        loss_of(table).backward()
        EDITS[edit](table.weight.grad)
        loss_of(table, IDS[:2], OFFSETS[:1]).backward()
    assert_same_step(*tables)


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adagrad, torch.optim.SparseAdam])
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_torchs_optimizers_take_the_gradient(optimizer):
    for table in (tables := twins()):
        loss_of(table).backward()
        optimizer(table.parameters(), lr=0.1).step()
    torch.testing.assert_close(*(table.weight for table in tables))


def test_what_refuses_a_sparse_gradient_refuses_this_one():
    for table in twins():
        loss_of(table).backward()
        with pytest.raises(RuntimeError, match="sparse gradients"):
            torch.optim.AdamW(table.parameters()).step()
        with pytest.raises(NotImplementedError, match="SparseCPU"):
            nn.utils.clip_grad_norm_(table.parameters(), 1.0)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("factor", [1, torch.inf])
def test_a_grad_scaler_unscales_it_or_skips_the_step(fused, factor):
    ours, theirs = twins()
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(factor * loss_of(ours)).backward()
    scaler.step(optgen.torch.SGD(ours.parameters(), lr=0.1, fused=fused))
    if factor == 1:
        loss_of(theirs).backward()
        torch.optim.SGD(theirs.parameters(), lr=0.1).step()
    torch.testing.assert_close(ours.weight, theirs.weight)


def test_hooks_see_the_gradient_and_may_replace_it():
    for table in (tables := twins()):
        optimizer, kept = optgen.torch.Adagrad(table.parameters()), []
        table.weight.register_post_accumulate_grad_hook(lambda _, optimizer=optimizer: optimizer.step())
        loss_of(table).backward()
        assert table is tables[1] or is_pooled(table)
        first, loss = table.weight.grad.to_dense(), loss_of(table)
        table.weight.register_hook(kept.append)
        table.weight.register_hook(lambda grad: 2 * grad)
        loss.backward()
        assert torch.equal(kept[0].to_dense(), first)
    torch.testing.assert_close(*(table.weight for table in tables))


def test_a_step_in_backward_takes_the_bags(monkeypatch):
    monkeypatch.setattr(PooledGradient, "expanded", None)
    for table in (tables := twins()):
        optimizer = optgen.torch.RowwiseAdagrad(table.parameters(), weight_decay=0.1, in_backward=table is tables[0])
        for _ in range(2):
            weights = torch.ones(8, requires_grad=True)
            with optimizer.accumulating():
                loss_of(table).backward()
            loss_of(table, IDS, OFFSETS, weights).backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(*(table.weight for table in tables))


def test_a_module_with_a_gradient_can_be_copied_and_converted():
    for table in (tables := twins()):
        loss_of(table).backward()
        assert copy.deepcopy(table).weight.grad is None
        loss_of(table.double()).backward()
    assert_same_step(*tables)


@pytest.mark.parametrize("options", [{"sparse": False}, {"sparse": False, "mode": "max"}, {"max_norm": 0.5}], ids=str)
def test_the_other_options_are_torchs(options):
    for table in (tables := twins(**options)):
        (loss_of(table) + loss_of(table)).backward()
    assert_same_step(*tables)


@pytest.mark.parametrize(
    ("offsets", "has_last"),
    [([0, 5, 2], False), ([0, -1, 3], False), ([0, 9], False), ([1, 2], False), ([], False), ([0, 5], True)],
)
def test_bad_offsets_are_refused_before_a_row_is_renormalized(offsets, has_last):
    ours, theirs = twins(include_last_offset=has_last, max_norm=0.5)
    with pytest.raises(RuntimeError, match="do not rise from 0 to the number of ids"):
        ours(IDS, torch.tensor(offsets, dtype=torch.int64))
    assert torch.equal(ours.weight, theirs.weight)


class Checkpointed(nn.Module):
    def __init__(self, table, use_reentrant):
        super().__init__()
        self.table, self.use_reentrant = table, use_reentrant

    def forward(self, *arguments):
        return checkpoint(self.table, *arguments, use_reentrant=self.use_reentrant)


@pytest.mark.parametrize("use_reentrant", [None, False, True], ids=["plain", "checkpointed", "reentrant"])
def test_under_ddp_the_gradient_is_torchs_own(use_reentrant):
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        for table in (tables := twins()):
            model = nn.parallel.DistributedDataParallel(
                table if use_reentrant is None else Checkpointed(table, use_reentrant)
            )
            loss_of(model, IDS, OFFSETS, torch.ones(8, requires_grad=True)).backward()
    finally:
        torch.distributed.destroy_process_group()
    assert type(tables[0].weight.grad) is torch.Tensor
    assert_same_step(*tables)


TRANSFORMS = {
    "script": torch.jit.script,
    "trace": lambda table: torch.jit.trace(table, IDS.view(2, 4)),
    "export": lambda table: torch.export.export(table, (IDS.view(2, 4),), strict=True).module(),
    "vmap": lambda table: lambda ids: torch.func.vmap(table)(ids[None])[0],
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.filterwarnings("ignore:`torch.jit", "ignore:There is a performance drop")
def test_it_is_exported_and_transformed_as_torchs_is(transform):
    ours, theirs = twins(padding_idx=4)
    assert torch.equal(TRANSFORMS[transform](ours)(IDS.view(2, 4)), theirs(IDS.view(2, 4)))


def test_a_compiled_model_keeps_it_pooled_and_is_one_graph_without_gradients():
    ours, theirs = twins()
    with torch.no_grad():
        assert torch.compile(lambda: loss_of(ours), backend="eager", fullgraph=True)() == loss_of(theirs)
    torch.compile(loss_of, backend="aot_eager")(ours).backward()
    loss_of(theirs).backward()
    assert_same_step(ours, theirs)
    assert is_pooled(ours)
