# `make generated` writes this file, from the catalogue and torch 2.13.
# fmt: off
# ruff: noqa
import os
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias, TypedDict, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from optgen.torch.embedding_bag import EmbeddingBag as EmbeddingBag
from optgen.torch.optimizer import Optimizer as Optimizer
from optgen.torch.errors import UnsupportedError as UnsupportedError
from optgen.torch.trainer import configure_trainer as configure_trainer

_Hyper: TypeAlias = float | Tensor | Callable[[Any], Any] | None

class _Shared(TypedDict, total=False):
    grad_scale: _Hyper | Sequence[Any]
    skip_nonfinite: bool
    stats: bool
    maximize: bool
    max_grad_norm: _Hyper | Sequence[Any]
    gradient_clipping_limits: _Hyper | Sequence[Any]
    weight_decay_factor: _Hyper | Sequence[Any]
    clipping_limits: _Hyper | Sequence[Any]
    ema_decay: _Hyper | Sequence[Any]
    seed: int
    state_dtype: Any
    master_weights: bool
    matmul_dtype: Any
    lazy: bool | str | None
    use_gradient_accumulation: bool
    backend: str | None
    foreach: bool | None
    fused: bool | None
    capturable: bool
    differentiable: bool

def load(spec: str | os.PathLike[str]) -> type[Optimizer]:
    """Returns the optimizer class for a name such as "adamw", a path, a combination of those, or a spec's text."""

def __getattr__(name: str) -> type[Optimizer]: ...

class Acprop(Optimizer):
    """Divides the gradient by the spread of the earlier ones (Zhuang et al., 2021). Follows optax.contrib.acprop."""
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.001, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999),
        eps: _Hyper = 1e-16, eps_root: _Hyper = 1e-16, weight_decay: _Hyper = 0, *, in_backward: Any = False,
        **shared: Unpack[_Shared],
    ) -> None: ...

class Adabelief(Optimizer):
    """Adam that divides by the gradient's spread around its average (Zhuang et al., 2020). Follows optax.adabelief."""
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.001, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999),
        eps: _Hyper = 1e-16, eps_root: _Hyper = 1e-16, weight_decay: _Hyper = 0, nesterov: bool = False, *,
        in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class Adabound(Optimizer):
    """Adam whose rates are clipped to bounds that close in on SGD's (Luo et al., 2019). Follows pytorch_optimizer.AdaBound.

    A schedule scales the bounds by its ratio to the largest rate so far. Upstream takes the ratio to the first rate,
    which is the same unless the rate rises.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.001, final_lr: _Hyper = 0.1,
        betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999), gamma: _Hyper = 0.001, eps: _Hyper = 1e-08,
        ams_bound: bool = False, weight_decay: _Hyper = 0, weight_decouple: bool = True, fixed_decay: bool = False, *,
        in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class Adadelta(Optimizer):
    """Steps in the units of the recent steps (Zeiler, 2012). Follows torch.optim.Adadelta."""
    def __init__(
        self, params: ParamsT, lr: _Hyper = 1.0, rho: _Hyper = 0.9, eps: _Hyper = 1e-06, weight_decay: _Hyper = 0,
        foreach: bool | None = None, *, capturable: bool = False, maximize: bool = False, differentiable: bool = False,
        fused: bool | None = None, in_backward: Any = False, grad_scale: _Hyper | Sequence[Any] = None,
        skip_nonfinite: bool = False, stats: bool = False, max_grad_norm: _Hyper | Sequence[Any] = None,
        gradient_clipping_limits: _Hyper | Sequence[Any] = None, weight_decay_factor: _Hyper | Sequence[Any] = None,
        clipping_limits: _Hyper | Sequence[Any] = None, ema_decay: _Hyper | Sequence[Any] = None, seed: int = 0,
        state_dtype: Any = None, master_weights: bool = False, matmul_dtype: Any = None, lazy: bool | str | None = None,
        use_gradient_accumulation: bool = True, backend: str | None = None,
    ) -> None: ...

class Adafactor(Optimizer):
    """Second moments factored into rows and columns (Shazeer and Stern, 2018). Follows torch.optim.Adafactor."""
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.01, beta2_decay: _Hyper = -0.8,
        eps: Sequence[_Hyper] | Callable[[Any], Any] = (None, 0.001), d: _Hyper = 1.0, weight_decay: _Hyper = 0.0, *,
        in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class Adagc(Optimizer):
    """AdamW that clips each tensor's gradient to its recent norm (Wang et al., 2025). Follows pytorch_optimizer.AdaGC.

    It departs in one thing: the warm-up's joint norm includes the L2 penalty of all tensors, whereas upstream's has
    only that of the tensors stepped so far.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.001, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999),
        eps: _Hyper = 1e-08, beta: _Hyper = 0.98, lambda_abs: _Hyper = 1, lambda_rel: _Hyper = 1.05,
        warmup_steps: _Hyper = 100, weight_decay: _Hyper = 0.1, weight_decouple: bool = True, fixed_decay: bool = False,
        *, in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class Adagrad(Optimizer):
    """Rates that fall with each weight's sum of squared gradients (Duchi et al., 2011). Follows torch.optim.Adagrad."""
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.01, lr_decay: _Hyper = 0, weight_decay: _Hyper = 0,
        initial_accumulator_value: _Hyper = 0, eps: _Hyper = 1e-10, foreach: bool | None = None, *,
        maximize: bool = False, differentiable: bool = False, fused: bool | None = None, capturable: bool = False,
        in_backward: Any = False, grad_scale: _Hyper | Sequence[Any] = None, skip_nonfinite: bool = False,
        stats: bool = False, max_grad_norm: _Hyper | Sequence[Any] = None,
        gradient_clipping_limits: _Hyper | Sequence[Any] = None, weight_decay_factor: _Hyper | Sequence[Any] = None,
        clipping_limits: _Hyper | Sequence[Any] = None, ema_decay: _Hyper | Sequence[Any] = None, seed: int = 0,
        state_dtype: Any = None, master_weights: bool = False, matmul_dtype: Any = None, lazy: bool | str | None = None,
        use_gradient_accumulation: bool = True, backend: str | None = None,
    ) -> None: ...

class Adai(Optimizer):
    """Momentum whose inertia adapts to each weight, in place of its rate (Xie et al., 2022). Follows pytorch_optimizer.Adai."""
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.001, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.1, 0.99),
        eps: _Hyper = 0.001, dampening: _Hyper = 1, weight_decay: _Hyper = 0, weight_decouple: bool = False,
        fixed_decay: bool = False, stable_weight_decay: bool = False, *, in_backward: Any = False,
        **shared: Unpack[_Shared],
    ) -> None: ...

class Adam(Optimizer):
    """Adaptive moment estimation (Kingma and Ba, 2015). Follows torch.optim.Adam."""
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.001, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999),
        eps: _Hyper = 1e-08, weight_decay: _Hyper = 0, amsgrad: bool = False, *, decoupled_weight_decay: bool = False,
        in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class AdamAtan2(Optimizer):
    """AdamW with an arctangent for its division, so it needs no epsilon (Everett et al., 2024).

    Follows adam_atan2_pytorch.AdamAtan2, without that package's additions to the paper.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.0001, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.99),
        weight_decay: _Hyper = 0, a: _Hyper = 1.27, b: _Hyper = 1, *, in_backward: Any = False,
        **shared: Unpack[_Shared],
    ) -> None: ...

class AdamMini(Optimizer):
    """AdamW with one second moment for each block of weights (Zhang et al., 2024). Follows the authors' Adam_mini.

    A block is an output neuron, a token's embedding, a whole vector, or an attention head. The authors' package picks
    blocks by fixed names, which are options here. It also exempts norms and biases from decay: use a group for that.
    With outputs first, a tensor of more than two axes has a block for each slice of axis 0, unless it is said to be a stack.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.001, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999),
        eps: _Hyper = 1e-08, weight_decay: _Hyper = 0, query_key_names: Sequence[str] = (), head_dim: int = 64,
        adam_names: Sequence[str] = (), stacked: Literal[None, True, False] = None, stacked_names: Sequence[str] = (),
        output_axis: Literal[0, -1] = 0, *, in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class Adamax(Optimizer):
    """Adam with the infinity norm (Kingma and Ba, 2015). Follows torch.optim.Adamax."""
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.002, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999),
        eps: _Hyper = 1e-08, weight_decay: _Hyper = 0, foreach: bool | None = None, *, maximize: bool = False,
        differentiable: bool = False, capturable: bool = False, fused: bool | None = None, in_backward: Any = False,
        grad_scale: _Hyper | Sequence[Any] = None, skip_nonfinite: bool = False, stats: bool = False,
        max_grad_norm: _Hyper | Sequence[Any] = None, gradient_clipping_limits: _Hyper | Sequence[Any] = None,
        weight_decay_factor: _Hyper | Sequence[Any] = None, clipping_limits: _Hyper | Sequence[Any] = None,
        ema_decay: _Hyper | Sequence[Any] = None, seed: int = 0, state_dtype: Any = None, master_weights: bool = False,
        matmul_dtype: Any = None, lazy: bool | str | None = None, use_gradient_accumulation: bool = True,
        backend: str | None = None,
    ) -> None: ...

class Adamaxw(Optimizer):
    """Adamax with decoupled weight decay (Loshchilov and Hutter, 2019). Follows optax.adamaxw."""
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.002, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999),
        eps: _Hyper = 1e-08, weight_decay: _Hyper = 0.0001, *, in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class Adamod(Optimizer):
    """Adam with each weight's rate capped by its own long average (Ding et al., 2019). Follows pytorch_optimizer.AdaMod."""
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.001, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.99, 0.9999),
        eps: _Hyper = 1e-08, weight_decay: _Hyper = 0, weight_decouple: bool = True, fixed_decay: bool = False, *,
        in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class Adamp(Optimizer):
    """Adam that does not lengthen scale-invariant weights (Heo et al., 2021). Follows pytorch_optimizer.AdamP.

    It departs in one thing: an L2 penalty acts on the step, whereas upstream adds it after the gradient has been used.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.001, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999),
        eps: _Hyper = 1e-08, delta: _Hyper = 0.1, wd_ratio: _Hyper = 0.1, nesterov: bool = False,
        weight_decay: _Hyper = 0, weight_decouple: bool = True, fixed_decay: bool = False,
        stacked: Literal[None, True, False] = None, stacked_names: Sequence[str] = (), output_axis: Literal[0, -1] = 0,
        *, in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class Adamuon(Optimizer):
    """Muon with Adam's second moment of the orthogonal update (Si et al., 2025). Follows pytorch_optimizer.AdaMuon.

    It departs in two things. An oblong matrix is iterated on through its Gram matrix, which changes only the rounding.
    AdamW shares the rate, the betas and the decay, as in the paper: give it a group with `use_muon` false for others.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.02, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.95),
        eps: _Hyper = 1e-10, use_adjusted_lr: bool = True,
        ns_coefficients: Sequence[_Hyper] | Callable[[Any], Any] = (3.4445, -4.775, 2.0315),
        polar_express: bool = False, ns_steps: int = 5, gram: Literal[None, True, False] = None,
        weight_decay: _Hyper = 0, weight_decouple: bool = True, adamw_names: Sequence[str] = (),
        use_muon: Literal[None, True, False] = None, stacked: Literal[None, True, False] = None,
        stacked_names: Sequence[str] = (), output_axis: Literal[0, -1] = 0, *, in_backward: Any = False,
        **shared: Unpack[_Shared],
    ) -> None: ...

class AdamW(Optimizer):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019). Follows torch.optim.AdamW."""
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.001, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999),
        eps: _Hyper = 1e-08, weight_decay: _Hyper = 0.01, amsgrad: bool = False, *, in_backward: Any = False,
        **shared: Unpack[_Shared],
    ) -> None: ...

class Adan(Optimizer):
    """Adaptive Nesterov momentum, from the change in the gradient (Xie et al., 2022). Follows optax.adan."""
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.001, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.98, 0.92, 0.99),
        eps: _Hyper = 1e-08, eps_root: _Hyper = 1e-08, weight_decay: _Hyper = 0, *, in_backward: Any = False,
        **shared: Unpack[_Shared],
    ) -> None: ...

class Adanorm(Optimizer):
    """Adam whose momentum takes each gradient at no less than its recent norm (Dubey et al., 2023).

    Follows pytorch_optimizer.AdaNorm.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.001, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.99),
        r: _Hyper = 0.95, eps: _Hyper = 1e-08, ams_bound: bool = False, weight_decay: _Hyper = 0,
        weight_decouple: bool = True, fixed_decay: bool = False, *, in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class Ademamix(Optimizer):
    """AdamW with a second, much slower momentum (Pagliardini et al., 2024). Follows optax.contrib.ademamix.

    The paper warms up `alpha` and the third of `betas`: give them schedules.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.001,
        betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999, 0.9999), alpha: _Hyper = 5, eps: _Hyper = 1e-08,
        eps_root: _Hyper = 0, weight_decay: _Hyper = 0, *, in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class Adopt(Optimizer):
    """Adam that normalizes before the momentum, by the previous second moment (Taniguchi et al., 2024).

    Follows optax.contrib.adopt. The first step only measures the gradient.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.001, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.9999),
        eps: _Hyper = 1e-06, nesterov: bool = False, use_clipping: bool = True, *, in_backward: Any = False,
        **shared: Unpack[_Shared],
    ) -> None: ...

class Amsgrad(Optimizer):
    """Adam that divides by the largest second moment so far (Reddi et al., 2018). Follows optax.amsgrad.

    It takes the largest of the corrected moments, whereas `adam` with `amsgrad` corrects the largest, as torch does.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.001, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999),
        eps: _Hyper = 1e-08, eps_root: _Hyper = 0, bias_correction_mu: bool = True, bias_correction_nu: bool = True, *,
        in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class Apollo(Optimizer):
    """The gradient, scaled as Adam would scale a small random projection of it, to save memory (Zhu et al., 2025).

    Follows pytorch_optimizer.APOLLO, and departs in three things. It scales the whole gradient, as the paper does,
    whereas upstream scales the projection and maps it back. Every matrix, stack and kernel is projected, and not only
    the matrices of a group with a `rank`. An update of zero does not limit the next one, which upstream takes thousands
    of steps to grow back.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.01, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999),
        eps: _Hyper = 1e-06, correct_bias: bool = True, rank: int = 128, update_proj_gap: int = 50, scale: _Hyper = 1,
        scale_type: Literal['tensor', 'channel'] = 'tensor',
        projection_type: Literal['std', 'reverse_std', 'left', 'right'] = 'std', weight_decay: _Hyper = 0,
        weight_decouple: bool = True, fixed_decay: bool = False, adamw_names: Sequence[str] = (),
        use_adamw: Literal[None, True, False] = None, stacked: Literal[None, True, False] = None,
        stacked_names: Sequence[str] = (), output_axis: Literal[0, -1] = 0, *, in_backward: Any = False,
        **shared: Unpack[_Shared],
    ) -> None: ...

class ASGD(Optimizer):
    """Averaged stochastic gradient descent (Polyak and Juditsky, 1992). Follows torch.optim.ASGD.

    `opt.eval()` swaps in the average.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.01, lambd: _Hyper = 0.0001, alpha: _Hyper = 0.75, t0: _Hyper = 1000000.0,
        weight_decay: _Hyper = 0, foreach: bool | None = None, maximize: bool = False, differentiable: bool = False,
        capturable: bool = False, *, fused: bool | None = None, in_backward: Any = False,
        grad_scale: _Hyper | Sequence[Any] = None, skip_nonfinite: bool = False, stats: bool = False,
        max_grad_norm: _Hyper | Sequence[Any] = None, gradient_clipping_limits: _Hyper | Sequence[Any] = None,
        weight_decay_factor: _Hyper | Sequence[Any] = None, clipping_limits: _Hyper | Sequence[Any] = None,
        ema_decay: _Hyper | Sequence[Any] = None, seed: int = 0, state_dtype: Any = None, master_weights: bool = False,
        matmul_dtype: Any = None, lazy: bool | str | None = None, use_gradient_accumulation: bool = True,
        backend: str | None = None,
    ) -> None: ...

class Came(Optimizer):
    """Adafactor with momentum, which steps further where the two agree (Luo et al., 2023). Follows pytorch_optimizer.CAME.

    It departs in one thing: `ams_bound` divides by the root of the largest second moment, and not by its fourth root.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.0002,
        betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999, 0.9999), eps1: _Hyper = 1e-30,
        eps2: _Hyper = 1e-16, clip_threshold: _Hyper = 1, ams_bound: bool = False, weight_decay: _Hyper = 0,
        weight_decouple: bool = True, fixed_decay: bool = False, *, in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class CautiousAdamW(Optimizer):
    """AdamW that moves only where the momentum agrees with the gradient (Liang et al., 2024).

    Follows timm's AdamW with `caution=True`.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.001, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999),
        eps: _Hyper = 1e-08, weight_decay: _Hyper = 0.01, *, in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class ClassicalMomentum(Optimizer):
    """Momentum with the rate inside the velocity (Sutskever et al., 2013). Follows Keras's SGD.

    It equals sgd and declearn_momentum while the rate is constant. When the rate changes, past steps keep their size.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.01, momentum: _Hyper = 0.9, nesterov: bool = False, *,
        in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class Cocob(Optimizer):
    """Bets on the sign of each gradient with a share of its winnings so far (Orabona and Tommasi, 2017).

    Follows optax.contrib.cocob.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 1, alpha: _Hyper = 100, eps: _Hyper = 1e-08, weight_decay: _Hyper = 0, *,
        in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class DadaptAdagrad(Optimizer):
    """Adagrad that estimates its own rate (Defazio and Mishchenko, 2023). Follows pytorch_optimizer.DAdaptAdaGrad.

    It departs in one thing: each group has its own `lr`.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 1, d0: _Hyper = 1e-06, growth_rate: _Hyper = ..., momentum: _Hyper = 0,
        eps: _Hyper = 0, weight_decay: _Hyper = 0, weight_decouple: bool = False, fixed_decay: bool = False, *,
        in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class DadaptAdamW(Optimizer):
    """AdamW that grows its rate with a bound on the distance to the solution (Defazio and Mishchenko, 2023).

    Follows optax.contrib.dadapt_adamw.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 1, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999),
        eps: _Hyper = 1e-08, estim_lr0: _Hyper = 1e-06, weight_decay: _Hyper = 0, *, in_backward: Any = False,
        **shared: Unpack[_Shared],
    ) -> None: ...

class DadaptAdan(Optimizer):
    """Adan that estimates its own rate (Defazio and Mishchenko, 2023). Follows pytorch_optimizer.DAdaptAdan.

    It departs in two things. The second moment averages squares, as in Adan, whereas upstream's averages fourth powers.
    Each group has its own `lr`.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 1, d0: _Hyper = 1e-06, growth_rate: _Hyper = ...,
        betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.98, 0.92, 0.99), eps: _Hyper = 1e-08,
        weight_decay: _Hyper = 0, weight_decouple: bool = False, *, in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class DadaptLion(Optimizer):
    """Lion that estimates its own rate (Defazio and Mishchenko, 2023). Follows pytorch_optimizer.DAdaptLion.

    It departs in one thing: each group has its own `lr`.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 1, d0: _Hyper = 1e-06,
        betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999), weight_decay: _Hyper = 0,
        weight_decouple: bool = False, fixed_decay: bool = False, *, in_backward: Any = False,
        **shared: Unpack[_Shared],
    ) -> None: ...

class DadaptSGD(Optimizer):
    """SGD that estimates its own rate (Defazio and Mishchenko, 2023). Follows pytorch_optimizer.DAdaptSGD.

    It departs in one thing: each group has its own `lr`.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 1, d0: _Hyper = 1e-06, growth_rate: _Hyper = ..., momentum: _Hyper = 0.9,
        weight_decay: _Hyper = 0, weight_decouple: bool = False, fixed_decay: bool = False, *, in_backward: Any = False,
        **shared: Unpack[_Shared],
    ) -> None: ...

class DeclearnMomentum(Optimizer):
    """Momentum with the rate outside the velocity (Polyak, 1964). Follows declearn's Optimizer with MomentumModule."""
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.01, beta: _Hyper = 0.9, nesterov: bool = False, w_decay: _Hyper = 0, *,
        in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class Diffgrad(Optimizer):
    """Adam that slows down where the gradient hardly changes (Dubey et al., 2019). Follows pytorch_optimizer.DiffGrad."""
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.001, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999),
        eps: _Hyper = 1e-08, rectify: bool = False, n_sma_threshold: _Hyper = 5, degenerated_to_sgd: bool = True,
        ams_bound: bool = False, weight_decay: _Hyper = 0, weight_decouple: bool = True, fixed_decay: bool = False, *,
        in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class Dion(Optimizer):
    """An orthonormal update of low rank, from one round of power iteration on the momentum (Ahn et al., 2025).

    Follows the paper's first algorithm, with the settings of the authors' simple version. What an update leaves out stays
    in the momentum.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.01, mu: _Hyper = 0.95, weight_decay: _Hyper = 0.01, rank: int = 768,
        epsilon: _Hyper = 1e-08, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.95),
        adamw_names: Sequence[str] = (), use_adamw: Literal[None, True, False] = None,
        stacked: Literal[None, True, False] = None, stacked_names: Sequence[str] = (), output_axis: Literal[0, -1] = 0,
        *, in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class Dog(Optimizer):
    """Gradient descent at the rate of the distance travelled over the gradients' norm (Ivgi et al., 2023).

    Follows optax.contrib.dog, whose `init_step` is the pair of `init_step_type` and `init_step` here.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 1,
        init_step_type: Literal['heuristic', 'distance', 'learning_rate'] = 'heuristic', init_step: _Hyper = 1e-06,
        eps: _Hyper = 1e-08, weight_decay: _Hyper = 0, *, in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class Dowg(Optimizer):
    """DoG with each gradient weighted by the distance travelled so far (Khaled et al., 2023).

    Follows optax.contrib.dowg.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 1, init_estim_sq_dist: _Hyper | Sequence[Any] = None, eps: _Hyper = 0.0001,
        weight_decay: _Hyper = 0, *, in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class Fromage(Optimizer):
    """Moves each tensor by a fixed share of its norm (Bernstein et al., 2020). Follows optax.fromage."""
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.01, min_norm: _Hyper = 1e-06, *, in_backward: Any = False,
        **shared: Unpack[_Shared],
    ) -> None: ...

class Galore(Optimizer):
    """AdamW within the gradient's leading singular directions, to save memory (Zhao et al., 2024).

    Follows pytorch_optimizer.GaLore, and departs in two things. Every matrix, stack and kernel is projected, and not
    only the matrices of a group with a `rank`. Singular vectors have a fixed sign, on which the moments depend.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.001, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999),
        eps: _Hyper = 1e-06, weight_decay: _Hyper = 0, rank: int = 128, update_proj_gap: int = 50, scale: _Hyper = 1,
        projection_type: Literal['std', 'reverse_std', 'left', 'right', 'full'] = 'std',
        adamw_names: Sequence[str] = (), use_adamw: Literal[None, True, False] = None,
        stacked: Literal[None, True, False] = None, stacked_names: Sequence[str] = (), output_axis: Literal[0, -1] = 0,
        *, in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class Grams(Optimizer):
    """Adam's step size, in the direction of the gradient's sign (Cao et al., 2024). Follows pytorch_optimizer.Grams.

    It departs in one thing: an L2 penalty acts on the step, whereas upstream adds it after the gradient has been used.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.001, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999),
        eps: _Hyper = 1e-06, weight_decay: _Hyper = 0, weight_decouple: bool = True, *, in_backward: Any = False,
        **shared: Unpack[_Shared],
    ) -> None: ...

class HfAdamWeightDecay(Optimizer):
    """Keras's Adam with decoupled weight decay, chosen by name (Loshchilov and Hutter, 2019).

    Follows transformers' AdamWeightDecay. Names are matched by regular expressions, as they were up to version 4.52.
    A sparse gradient is clipped after its repeated rows are summed, not before.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.001, beta_1: _Hyper = 0.9, beta_2: _Hyper = 0.999,
        epsilon: _Hyper = 1e-07, amsgrad: bool = False, weight_decay_rate: _Hyper = 0,
        include_in_weight_decay: Sequence[str] = (), exclude_from_weight_decay: Sequence[str] = (),
        clipnorm: _Hyper | Sequence[Any] = None, global_clipnorm: _Hyper | Sequence[Any] = None, *,
        in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class KlSoap(Optimizer):
    """SOAP with each side's factor estimated from gradients that the other side has whitened (Lin et al., 2025).

    Follows pytorch_optimizer.KLSOAP, which has no bias corrections. A matrix's first step only finds the bases. It departs
    in how it takes other shapes: a kernel is one matrix, and beside a side that is too long the other keeps its basis.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.0001, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.98),
        shampoo_beta: _Hyper | Sequence[Any] = None, eps: _Hyper = 1e-09, weight_decay: _Hyper = 0.01,
        init_factor: _Hyper = 0.001, max_preconditioner_value: _Hyper = 4000, precondition_frequency: int = 10,
        max_precondition_dim: int = 10000, adamw_names: Sequence[str] = (),
        use_adamw: Literal[None, True, False] = None, stacked: Literal[None, True, False] = None,
        stacked_names: Sequence[str] = (), output_axis: Literal[0, -1] = 0, *, in_backward: Any = False,
        **shared: Unpack[_Shared],
    ) -> None: ...

class Lamb(Optimizer):
    """AdamW with each tensor's step scaled to the norm of its weights (You et al., 2020). Follows optax.lamb."""
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.001, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999),
        eps: _Hyper = 1e-06, eps_root: _Hyper = 0, weight_decay: _Hyper = 0, *, in_backward: Any = False,
        **shared: Unpack[_Shared],
    ) -> None: ...

class Laprop(Optimizer):
    """Momentum of gradients that are already divided by their scale (Ziyin et al., 2020). Follows pytorch_optimizer.LaProp.

    It departs in two things. A rate of 0 stops the weights, whereas upstream's coast on. An L2 penalty acts on the
    step, whereas upstream adds it after the gradient has been used.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.0004, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999),
        eps: _Hyper = 1e-15, centered: bool = False, steps_before_using_centered: _Hyper = 10, ams_bound: bool = False,
        weight_decay: _Hyper = 0, weight_decouple: bool = True, fixed_decay: bool = False, *, in_backward: Any = False,
        **shared: Unpack[_Shared],
    ) -> None: ...

class Lars(Optimizer):
    """Momentum with each tensor's gradient scaled to the norm of its weights (You et al., 2017). Follows optax.lars."""
    def __init__(
        self, params: ParamsT, lr: _Hyper = 1, weight_decay: _Hyper = 0, trust_coefficient: _Hyper = 0.001,
        eps: _Hyper = 0, trust_ratio_mask: bool = True, momentum: _Hyper = 0.9, nesterov: bool = False, *,
        in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class Lion(Optimizer):
    """Steps by the sign of a blend of momentum and gradient (Chen et al., 2023). Follows optax.lion."""
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.0001, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.99),
        weight_decay: _Hyper = 0.001, *, in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class Lookahead(Optimizer):
    """Adam, drawn back every few steps towards slowly moving weights (Zhang et al., 2019).

    Follows optax.lookahead around optax.adamw. `opt.eval()` swaps in the slow weights.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.001, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999),
        eps: _Hyper = 1e-08, weight_decay: _Hyper = 0, sync_period: _Hyper = 5, slow_step_size: _Hyper = 0.5, *,
        in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class Madgrad(Optimizer):
    """Dual averaging with momentum, scaled by a cube root (Defazio and Jelassi, 2022). Follows pytorch_optimizer.MADGRAD."""
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.001, momentum: _Hyper = 0.9, eps: _Hyper = 1e-06,
        weight_decay: _Hyper = 0, weight_decouple: bool = False, *, in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class Mars(Optimizer):
    """AdamW on a gradient whose variance is reduced by the previous one (Yuan et al., 2024).

    This is the paper's approximate MARS-AdamW. Follows pytorch_optimizer.MARS, but with `eps` placed as in AdamW, and
    with the rate of vectors as a factor, so that it follows a schedule.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.003, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.95, 0.99),
        eps: _Hyper = 1e-08, weight_decay: _Hyper = 0, gamma: _Hyper = 0.025, optimize_1d: bool = False,
        lr_1d_factor: _Hyper = 1, betas_1d: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.95),
        weight_decay_1d: _Hyper = 0.1, *, in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class Momo(Optimizer):
    """Momentum with a Polyak rate, from an averaged model of the loss (Schaipp et al., 2024).

    Follows optax.contrib.momo. Every step takes the batch's loss, and all groups have the same settings.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 1, beta: _Hyper = 0.9, lower_bound: _Hyper = 0, weight_decay: _Hyper = 0,
        adapt_lower_bound: bool = False, *, in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class MomoAdam(Optimizer):
    """Adam with a Polyak rate, from an averaged model of the loss (Schaipp et al., 2024).

    Follows optax.contrib.momo_adam. Every step takes the batch's loss, and all groups have the same settings.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.01, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999),
        eps: _Hyper = 1e-08, lower_bound: _Hyper = 0, weight_decay: _Hyper = 0, adapt_lower_bound: bool = False, *,
        in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class Muon(Optimizer):
    """Momentum, orthogonalized by Newton-Schulz iteration (Jordan et al., 2024). Follows torch.optim.Muon.

    It is for the matrices of hidden layers, stacks of them, and convolution kernels. muon_adamw takes a whole model.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.001, weight_decay: _Hyper = 0.1, momentum: _Hyper = 0.95,
        nesterov: bool = True, ns_coefficients: Sequence[_Hyper] | Callable[[Any], Any] = (3.4445, -4.775, 2.0315),
        eps: _Hyper = 1e-07, ns_steps: int = 5, adjust_lr_fn: Literal[None, 'original', 'match_rms_adamw'] = None, *,
        in_backward: Any = False, gram: bool = False, stacked: Literal[None, True, False] = None,
        stacked_names: Sequence[str] = (), output_axis: Literal[0, -1] = 0, polar_express: bool = False,
        **shared: Unpack[_Shared],
    ) -> None: ...

class MuonAdamW(Optimizer):
    """Muon for matrices and convolution kernels, and AdamW for the rest, at one rate (Liu et al., 2025).

    The halves follow torch.optim.Muon and torch.optim.AdamW. A shape does not tell an embedding or an output layer from
    a hidden matrix: list those in `adamw_names`, or put them in a group with `use_muon` false.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.001, weight_decay: _Hyper = 0.1, momentum: _Hyper = 0.95,
        nesterov: bool = True, ns_coefficients: Sequence[_Hyper] | Callable[[Any], Any] = (3.4445, -4.775, 2.0315),
        ns_steps: int = 5, adjust_lr_fn: Literal['original', 'match_rms_adamw'] = 'match_rms_adamw', gram: bool = False,
        betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.95), eps: _Hyper = 1e-08,
        adamw_names: Sequence[str] = (), use_muon: Literal[None, True, False] = None, output_axis: Literal[0, -1] = 0,
        stacked: Literal[None, True, False] = None, stacked_names: Sequence[str] = (), polar_express: bool = False, *,
        in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class NAdam(Optimizer):
    """Adam with Nesterov momentum (Dozat, 2016). Follows torch.optim.NAdam."""
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.002, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999),
        eps: _Hyper = 1e-08, weight_decay: _Hyper = 0, momentum_decay: _Hyper = 0.004,
        decoupled_weight_decay: bool = False, *, in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class Nero(Optimizer):
    """Turns each neuron by a set angle, and keeps it balanced (Liu et al., 2021). Follows pytorch_optimizer.Nero."""
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.01, beta: _Hyper = 0.999, eps: _Hyper = 1e-08, constraints: bool = True,
        stacked: Literal[None, True, False] = None, stacked_names: Sequence[str] = (), output_axis: Literal[0, -1] = 0,
        *, in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class NoisySGD(Optimizer):
    """Gradient descent with Gaussian noise that fades (Neelakantan et al., 2015). Follows optax.noisy_sgd."""
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.01, eta: _Hyper = 0.01, gamma: _Hyper = 0.55, *, in_backward: Any = False,
        **shared: Unpack[_Shared],
    ) -> None: ...

class Normuon(Optimizer):
    """Muon with each neuron's update normalized by its second moment (Li et al., 2025).

    Follows the authors' NorMuon, which keeps the norm of Muon's update. The neurons are a matrix's outputs.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.02, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.95, 0.95),
        eps: _Hyper = 1e-10, weight_decay: _Hyper = 0, nesterov: bool = True,
        ns_coefficients: Sequence[_Hyper] | Callable[[Any], Any] = (3.4445, -4.775, 2.0315), ns_steps: int = 5,
        adjust_lr_fn: Literal['original', 'match_rms_adamw'] = 'original', gram: bool = False,
        stacked: Literal[None, True, False] = None, stacked_names: Sequence[str] = (), output_axis: Literal[0, -1] = 0,
        polar_express: bool = False, *, in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class Novograd(Optimizer):
    """Momentum of gradients normalized tensor by tensor (Ginsburg et al., 2019). Follows optax.novograd."""
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.01, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.25),
        eps: _Hyper = 1e-06, eps_root: _Hyper = 0, weight_decay: _Hyper = 0, *, in_backward: Any = False,
        **shared: Unpack[_Shared],
    ) -> None: ...

class OptimisticAdam(Optimizer):
    """Adam that expects its direction's last change to repeat, for GANs (Daskalakis et al., 2018).

    Follows optax.optimistic_adam_v2.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.001, alpha: _Hyper = 1, beta: _Hyper = 1,
        betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999), eps: _Hyper = 1e-08, eps_root: _Hyper = 0,
        nesterov: bool = True, *, in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class OptimisticGradientDescent(Optimizer):
    """Gradient descent that expects the gradient's last change to repeat, for games (Mokhtari et al., 2020).

    Follows optax.optimistic_gradient_descent.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.01, alpha: _Hyper = 1, beta: _Hyper = 1, *, in_backward: Any = False,
        **shared: Unpack[_Shared],
    ) -> None: ...

class OrtAdamW(Optimizer):
    """AdamW in ONNX Runtime's two modes (Loshchilov and Hutter, 2019). Follows com.microsoft.AdamWOptimizer.

    `step(grads, update_signal=flag)` does nothing if the flag is false, and returns whether it updated.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.001, alpha: _Hyper = 0.9, beta: _Hyper = 0.999, epsilon: _Hyper = 1e-08,
        weight_decay: _Hyper = 0.01, adam_mode: Literal[0, 1] = 0, correct_bias: Literal[0, 1] = 1, *,
        in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class PartialRowwiseAdam(Optimizer):
    """AdamW with one second moment for each row of a table (Mudigere et al., 2022).

    Follows FBGEMM's partial row-wise Adam. The bias corrections count the table's steps, not the row's.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.01, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999),
        eps: _Hyper = 1e-08, weight_decay: _Hyper = 0, *, in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class PolyakSGD(Optimizer):
    """Gradient descent at the rate that would bring a linear loss to its least value (Loizou et al., 2021).

    Follows optax.polyak_sgd, whose `max_learning_rate` is `lr` here. Every step takes the batch's loss.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 1, scaling: _Hyper = 1, f_min: _Hyper = 0, eps: _Hyper = 0,
        variant: Literal['sps', 'sps+'] = 'sps', *, in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class Prodigy(Optimizer):
    """Adam that estimates its own rate, from the distance travelled (Mishchenko and Defazio, 2024).

    Follows prodigyopt.Prodigy. The estimate `d` is one for the model, so groups must agree on the settings behind it.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 1, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999),
        beta3: _Hyper | Sequence[Any] = None, eps: _Hyper = 1e-08, weight_decay: _Hyper = 0, decouple: bool = True,
        use_bias_correction: bool = False, safeguard_warmup: bool = False, d0: _Hyper = 1e-06, d_coef: _Hyper = 1,
        growth_rate: _Hyper = ..., *, in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class PsgdKron(Optimizer):
    """Momentum, whitened by a Kronecker product of triangles that are fitted by gradient steps (Li, 2018).

    Follows pytorch_optimizer.Kron. It departs in these things. A kernel is one matrix. The two factors' sizes are balanced
    at every fit, and not at random, which changes only the rounding. Vectors go to AdamW; with `use_adamw` false they have
    a diagonal factor, as upstream. The fit sees noise of 1e-15, or else a long run of zero gradients would grow the
    factors until the next gradient overflows.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.001, momentum: _Hyper = 0.9, weight_decay: _Hyper = 0,
        weight_decouple: bool = True, pre_conditioner_update_probability: _Hyper | Sequence[Any] = None,
        precondition_lr: _Hyper = 0.1, momentum_into_precondition_update: bool = True, max_size_triangular: int = 8192,
        memory_save_mode: Literal[None, 'one_diag', 'smart_one_diag', 'all_diag'] = None,
        adamw_betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999), adamw_names: Sequence[str] = (),
        use_adamw: Literal[None, True, False] = None, stacked: Literal[None, True, False] = None,
        stacked_names: Sequence[str] = (), output_axis: Literal[0, -1] = 0, *, in_backward: Any = False,
        **shared: Unpack[_Shared],
    ) -> None: ...

class Qhadam(Optimizer):
    """Adam with each moment blended with the newest gradient (Ma and Yarats, 2019). Follows pytorch_optimizer.QHAdam."""
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.001, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999),
        nus: Sequence[_Hyper] | Callable[[Any], Any] = (1, 1), eps: _Hyper = 1e-08, weight_decay: _Hyper = 0,
        weight_decouple: bool = False, fixed_decay: bool = False, *, in_backward: Any = False,
        **shared: Unpack[_Shared],
    ) -> None: ...

class Qhm(Optimizer):
    """A blend of momentum and plain SGD (Ma and Yarats, 2019). Follows pytorch_optimizer.QHM."""
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.001, momentum: _Hyper = 0, nu: _Hyper = 1, weight_decay: _Hyper = 0,
        weight_decouple: bool = False, fixed_decay: bool = False, *, in_backward: Any = False,
        **shared: Unpack[_Shared],
    ) -> None: ...

class RAdam(Optimizer):
    """Adam with its variance rectified, in place of a warm-up (Liu et al., 2020). Follows torch.optim.RAdam."""
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.001, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999),
        eps: _Hyper = 1e-08, weight_decay: _Hyper = 0, decoupled_weight_decay: bool = False, *,
        in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class Ranger(Optimizer):
    """RAdam with Lookahead, on centralized gradients (Wright, 2019). Follows pytorch_optimizer.Ranger.

    It departs in one thing: until the variance can be rectified the weights wait, whereas upstream's climb the
    gradient.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.001, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.95, 0.999),
        eps: _Hyper = 1e-05, alpha: _Hyper = 0.5, k: _Hyper = 6, n_sma_threshold: _Hyper = 5,
        degenerated_to_sgd: bool = False, use_gc: bool = True, gc_conv_only: bool = False, weight_decay: _Hyper = 0,
        weight_decouple: bool = True, fixed_decay: bool = False, stacked: Literal[None, True, False] = None,
        stacked_names: Sequence[str] = (), output_axis: Literal[0, -1] = 0, *, in_backward: Any = False,
        **shared: Unpack[_Shared],
    ) -> None: ...

class RMSprop(Optimizer):
    """Divides by the gradient's recent root mean square (Tieleman and Hinton, 2012). Follows torch.optim.RMSprop."""
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.01, alpha: _Hyper = 0.99, eps: _Hyper = 1e-08, weight_decay: _Hyper = 0,
        momentum: _Hyper = 0, centered: bool = False, capturable: bool = False, foreach: bool | None = None,
        maximize: bool = False, differentiable: bool = False, *, fused: bool | None = None, in_backward: Any = False,
        grad_scale: _Hyper | Sequence[Any] = None, skip_nonfinite: bool = False, stats: bool = False,
        max_grad_norm: _Hyper | Sequence[Any] = None, gradient_clipping_limits: _Hyper | Sequence[Any] = None,
        weight_decay_factor: _Hyper | Sequence[Any] = None, clipping_limits: _Hyper | Sequence[Any] = None,
        ema_decay: _Hyper | Sequence[Any] = None, seed: int = 0, state_dtype: Any = None, master_weights: bool = False,
        matmul_dtype: Any = None, lazy: bool | str | None = None, use_gradient_accumulation: bool = True,
        backend: str | None = None,
    ) -> None: ...

class RowwiseAdagrad(Optimizer):
    """Adagrad with one accumulator for each row of a table (Mudigere et al., 2022).

    Follows FBGEMM's exact row-wise Adagrad, with the settings of torch.optim.Adagrad.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.01, lr_decay: _Hyper = 0, weight_decay: _Hyper = 0,
        initial_accumulator_value: _Hyper = 0, eps: _Hyper = 1e-10, *, in_backward: Any = False,
        **shared: Unpack[_Shared],
    ) -> None: ...

class Rprop(Optimizer):
    """Steps that grow while the gradient keeps its sign (Riedmiller and Braun, 1993). Follows torch.optim.Rprop."""
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.01, etas: Sequence[_Hyper] | Callable[[Any], Any] = (0.5, 1.2),
        step_sizes: Sequence[_Hyper] | Callable[[Any], Any] = (1e-06, 50), *, in_backward: Any = False,
        **shared: Unpack[_Shared],
    ) -> None: ...

class ScheduleFreeAdamW(Optimizer):
    """AdamW with averaging in place of a schedule (Defazio et al., 2024). Follows schedulefree.AdamWScheduleFree.

    `param` is the paper's y, where gradients are taken. `opt.eval()` swaps in its x, the average to evaluate and save.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.0025, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999),
        eps: _Hyper = 1e-08, weight_decay: _Hyper = 0, warmup_steps: _Hyper = 0, r: _Hyper = 0,
        weight_lr_power: _Hyper = 2, *, in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class ScheduleFreeRAdam(Optimizer):
    """RAdam with averaging in place of a schedule, so it needs no warm-up either (Defazio et al., 2024).

    Follows pytorch_optimizer.ScheduleFreeRAdam. Without `silent_sgd_phase` the first steps have the rate `lr`, as in
    the authors' package, whereas pytorch_optimizer's have a rate of 1. `opt.eval()` swaps in the average, which is the
    one to evaluate and save.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.0025, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999),
        eps: _Hyper = 1e-08, weight_decay: _Hyper = 0, r: _Hyper = 0, weight_lr_power: _Hyper = 2,
        silent_sgd_phase: bool = True, *, in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class ScheduleFreeSGD(Optimizer):
    """SGD with averaging in place of momentum and a schedule (Defazio et al., 2024).

    Follows optax.contrib.schedule_free_sgd. `opt.eval()` swaps in the average, which is the one to evaluate and save.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 1, b1: _Hyper = 0.9, weight_decay: _Hyper = 0, weight_lr_power: _Hyper = 2,
        *, in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class Scion(Optimizer):
    """Steps to the point of a norm's ball that best matches the momentum (Pethick et al., 2025).

    Follows pytorch_optimizer.SCION, and leaves the weights' first values to you. It departs in these things. Norms are given
    by name, and their arguments are options; a transposed one is the other `output_axis`. An oblong matrix is iterated on
    through its Gram matrix, which changes only the rounding. Vectors go to AdamW; with `use_adamw` false they are divided by
    their root mean square, as upstream.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.001, momentum: _Hyper = 0.1, scale: _Hyper = 1, constraint: bool = False,
        norm_type: Literal['spectral', 'sign', 'col', 'row'] = 'spectral', normalize: Literal[None, True, False] = None,
        max_scale: bool = False, ns_coefficients: Sequence[_Hyper] | Callable[[Any], Any] = (3.4445, -4.775, 2.0315),
        polar_express: bool = False, ns_steps: int = 5, gram: Literal[None, True, False] = None,
        weight_decay: _Hyper = 0, weight_decouple: bool = True,
        adamw_betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999), adamw_names: Sequence[str] = (),
        use_adamw: Literal[None, True, False] = None, stacked: Literal[None, True, False] = None,
        stacked_names: Sequence[str] = (), output_axis: Literal[0, -1] = 0, *, in_backward: Any = False,
        **shared: Unpack[_Shared],
    ) -> None: ...

class SGD(Optimizer):
    """Stochastic gradient descent, with optional momentum (Polyak, 1964). Follows torch.optim.SGD."""
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.001, momentum: _Hyper = 0, dampening: _Hyper = 0,
        weight_decay: _Hyper = 0, nesterov: bool = False, *, in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class Sgdp(Optimizer):
    """Momentum that does not lengthen scale-invariant weights (Heo et al., 2021). Follows pytorch_optimizer.SGDP.

    It departs in one thing: an L2 penalty acts on the step, whereas upstream adds it after the gradient has been used.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.001, momentum: _Hyper = 0, dampening: _Hyper = 0, eps: _Hyper = 1e-08,
        delta: _Hyper = 0.1, wd_ratio: _Hyper = 0.1, nesterov: bool = False, weight_decay: _Hyper = 0,
        weight_decouple: bool = True, fixed_decay: bool = False, stacked: Literal[None, True, False] = None,
        stacked_names: Sequence[str] = (), output_axis: Literal[0, -1] = 0, *, in_backward: Any = False,
        **shared: Unpack[_Shared],
    ) -> None: ...

class Sgld(Optimizer):
    """Stochastic gradient Langevin dynamics, which samples weights instead of converging (Welling and Teh, 2011).

    Follows the paper, whose step size is 2 * lr. As lr falls, the weights are drawn from exp(-loss / temperature).
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.001, weight_decay: _Hyper = 0, temperature: _Hyper = 1, *,
        in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class Shampoo(Optimizer):
    """Whitens the gradient from both sides, at the step size of a simpler method (Gupta et al., 2018; Anil et al., 2020).

    Follows pytorch_optimizer.ScalableShampoo, whose defaults leave the first 1,000 steps to the graft: lower
    `preconditioning_compute_steps` for a short run. It departs in these things. A kernel is one matrix, and a matrix of at
    most `block_size` elements is not merged into a vector. Beside a side that is too long, the other keeps its
    preconditioner. Roots are exact, and not iterated. Grafts and sides are given by name. Vectors go to AdamW; with
    `use_adamw` false they take the graft's step, as there.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.001, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999),
        graft_type: Literal['none', 'sgd', 'adagrad', 'rmsprop', 'sign'] = 'sgd', diagonal_eps: _Hyper = 1e-10,
        matrix_eps: _Hyper = 1e-06, preconditioning_compute_steps: int = 1000, statistics_compute_steps: int = 1,
        start_preconditioning_step: int = 25, block_size: int = 512,
        no_preconditioning_for_layers_with_dim_gt: int = 8192,
        pre_conditioner_type: Literal['all', 'left', 'right'] = 'all', inverse_exponent_override: int = 0,
        nesterov: bool = True, moving_average_for_momentum: bool = False, decoupled_learning_rate: bool = True,
        weight_decay: _Hyper = 0, decoupled_weight_decay: bool = False,
        adamw_betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999), adamw_names: Sequence[str] = (),
        use_adamw: Literal[None, True, False] = None, stacked: Literal[None, True, False] = None,
        stacked_names: Sequence[str] = (), output_axis: Literal[0, -1] = 0, *, in_backward: Any = False,
        **shared: Unpack[_Shared],
    ) -> None: ...

class SignSGD(Optimizer):
    """Steps by the sign of the gradient (Bernstein et al., 2018). Follows optax.sign_sgd."""
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.001, *, in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class Signum(Optimizer):
    """Steps by the sign of the gradient's moving average (Bernstein et al., 2018). Follows optax.signum."""
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.001, beta: _Hyper = 0.9, *, in_backward: Any = False,
        **shared: Unpack[_Shared],
    ) -> None: ...

class SimplifiedAdemamix(Optimizer):
    """AdEMAMix with one slow momentum, and the gradient in place of the fast one (Morwani et al., 2025).

    Follows optax.contrib.simplified_ademamix. The momentum is a sum, so it needs a smaller rate than Adam does.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 1e-05, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.99, 0.95),
        alpha: _Hyper = 0, eps: _Hyper = 1e-08, eps_root: _Hyper = 0, weight_decay: _Hyper = 0, *,
        in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class Sm3(Optimizer):
    """Adagrad with one bound on the squared gradients for each row and each column (Anil et al., 2019).

    Follows optax.sm3. Each matrix of a stack has its own bounds here; `optgen.optax.sm3` shares them, as optax does.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.1, momentum: _Hyper = 0.9, eps: _Hyper = 1e-08, *,
        in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class Soap(Optimizer):
    """AdamW in the eigenbases of Shampoo's preconditioners (Vyas et al., 2024). Follows pytorch_optimizer.SOAP.

    The first step only finds the bases. It departs in how it takes other shapes: a kernel is one matrix, without a basis
    for each axis, and a vector has none. The momentum is kept in the bases, which saves two products a step.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.003, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.95, 0.95),
        shampoo_beta: _Hyper | Sequence[Any] = None, eps: _Hyper = 1e-08, weight_decay: _Hyper = 0.01,
        precondition_frequency: int = 10, max_precondition_dim: int = 10000, correct_bias: bool = True,
        normalize_gradient: bool = False, adamw_names: Sequence[str] = (), use_adamw: Literal[None, True, False] = None,
        stacked: Literal[None, True, False] = None, stacked_names: Sequence[str] = (), output_axis: Literal[0, -1] = 0,
        *, in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class Sophia(Optimizer):
    """Momentum divided by an estimate of the Hessian's diagonal, and clipped (Liu et al., 2024).

    Follows the authors' SophiaG. Every ten steps or so, pass `hessian=` to `step`: for Sophia-G, the batch size times
    the squared gradient of the loss on labels sampled from the model. Until then every step is lr times a sign.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.0001, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.965, 0.99),
        rho: _Hyper = 0.04, weight_decay: _Hyper = 0.1, eps: _Hyper = 1e-15, *, in_backward: Any = False,
        **shared: Unpack[_Shared],
    ) -> None: ...

class SparseAdam(Optimizer):
    """Adam on the rows that have a gradient (Kingma and Ba, 2015). Follows torch.optim.SparseAdam."""
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.001, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999),
        eps: _Hyper = 1e-08, maximize: bool = False, *, foreach: bool | None = None, fused: bool | None = None,
        capturable: bool = False, differentiable: bool = False, in_backward: Any = False,
        grad_scale: _Hyper | Sequence[Any] = None, skip_nonfinite: bool = False, stats: bool = False,
        max_grad_norm: _Hyper | Sequence[Any] = None, gradient_clipping_limits: _Hyper | Sequence[Any] = None,
        weight_decay_factor: _Hyper | Sequence[Any] = None, clipping_limits: _Hyper | Sequence[Any] = None,
        ema_decay: _Hyper | Sequence[Any] = None, seed: int = 0, state_dtype: Any = None, master_weights: bool = False,
        matmul_dtype: Any = None, lazy: bool | str | None = None, use_gradient_accumulation: bool = True,
        backend: str | None = None,
    ) -> None: ...

class Splus(Optimizer):
    """The sign of the momentum in Shampoo's eigenbases, with an average of the weights to evaluate (Frans et al., 2025).

    Follows pytorch_optimizer.SPlus. `opt.eval()` swaps in the average. It departs in how it takes other shapes: stacks and
    kernels count as matrices, and vectors go to AdamW; with `use_adamw` false they step by their momentum's sign, as
    upstream.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.1, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999),
        ema_rate: _Hyper = 0.999, nonstandard_constant: _Hyper = 0.001, inverse_steps: int = 100, max_dim: int = 10000,
        weight_decay: _Hyper = 0.01, weight_decouple: bool = True, fixed_decay: bool = False,
        adamw_names: Sequence[str] = (), use_adamw: Literal[None, True, False] = None,
        stacked: Literal[None, True, False] = None, stacked_names: Sequence[str] = (), output_axis: Literal[0, -1] = 0,
        *, in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class StableAdamW(Optimizer):
    """AdamW that lowers a tensor's rate when its second moment is out of date (Wortsman et al., 2023).

    Follows pytorch_optimizer.StableAdamW.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.001, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.99),
        weight_decay: _Hyper = 0.01, eps: _Hyper = 1e-08, *, in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class StableSpam(Optimizer):
    """AdamW that clips spikes, steadies the gradient's norm and resets its moments (Huang et al., 2025).

    Follows pytorch_optimizer.StableSPAM, where a `gamma1` of -1 is what `none` is here.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.001, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999),
        eps: _Hyper = 1e-08, weight_decay: _Hyper = 0, gamma1: _Hyper = 0.7, gamma2: _Hyper = 0.9,
        theta: _Hyper = 0.999, t_max: _Hyper | Sequence[Any] = None, eta_min: _Hyper = 0.5,
        update_proj_gap: _Hyper = 1000, *, in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class TpuAdadelta(Optimizer):
    """Adadelta for embedding tables (Zeiler, 2012). Follows TensorFlow's AdadeltaParameters for TPU embeddings."""
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.001, rho: _Hyper = 0.95, epsilon: _Hyper = 1e-07,
        initial_accumulator: _Hyper = 0, initial_update: _Hyper = 0, *, in_backward: Any = False,
        **shared: Unpack[_Shared],
    ) -> None: ...

class TpuAdagrad(Optimizer):
    """Adagrad for embedding tables, with no epsilon (Duchi et al., 2011).

    Follows TensorFlow's AdagradParameters for TPU embeddings.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.001, initial_accumulator: _Hyper = 0.1, *, in_backward: Any = False,
        **shared: Unpack[_Shared],
    ) -> None: ...

class TpuAdagradMomentum(Optimizer):
    """Adagrad for embedding tables, with momentum on the scaled gradient (Agarwal et al., 2020).

    Follows TensorFlow's AdagradMomentumParameters for TPU embeddings, as jax-tpu-embedding computes it.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.001, momentum: _Hyper = 0, use_nesterov: bool = False,
        exponent: _Hyper = 2, beta2: _Hyper = 1, epsilon: _Hyper = 1e-10, *, in_backward: Any = False,
        **shared: Unpack[_Shared],
    ) -> None: ...

class TpuAdam(Optimizer):
    """Adam for embedding tables, with no bias correction (Kingma and Ba, 2015).

    Follows TensorFlow's AdamParameters for TPU embeddings. For ordinary Adam, schedule the rate of update t as
    lr * sqrt(1 - beta2 ** t) / (1 - beta1 ** t).
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.001, beta1: _Hyper = 0.9, beta2: _Hyper = 0.999, epsilon: _Hyper = 1e-07,
        initial_m: _Hyper = 0, initial_v: _Hyper = 0, use_non_lazy_adam: bool = False, use_sum_inside_sqrt: bool = True,
        *, in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class TpuCenteredRMSprop(Optimizer):
    """RMSProp for embedding tables that divides by the standard deviation (Graves, 2013).

    Follows TensorFlow's CenteredRmsPropParameters for TPU embeddings.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.001, rho: _Hyper = 0.9, momentum: _Hyper = 0, epsilon: _Hyper = 1e-10,
        initial_ms: _Hyper = 1, initial_mom: _Hyper = 0, initial_mg: _Hyper = 0, *, in_backward: Any = False,
        **shared: Unpack[_Shared],
    ) -> None: ...

class TpuFtrl(Optimizer):
    """Follow the regularized leader, which leaves many weights at exactly zero (McMahan et al., 2013).

    Follows TensorFlow's FtrlParameters for TPU embeddings, except that a step which would divide by a rate of 0
    changes nothing.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.001, l1: _Hyper = 0, l2: _Hyper = 0, lr_power: _Hyper = -0.5,
        initial_accum: _Hyper = 0.1, initial_linear: _Hyper = 0, beta: _Hyper = 0, multiply_linear_by_lr: bool = False,
        *, in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class TpuLion(Optimizer):
    """Lion for embedding tables, which steps by the sign of its momentum (Chen et al., 2023).

    Follows TensorFlow's LionParameters for TPU embeddings.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.0001, beta1: _Hyper = 0.9, beta2: _Hyper = 0.99,
        use_non_lazy_lion: bool = False, *, in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class TpuMdlAdagradLight(Optimizer):
    """Adagrad that serves a weight only once it has paid for itself in loss, after the paper (Shamir, 2015).

    The fields are those of TensorFlow's MdlAdagradLightParameters, whose update is not public, so this may not match
    a TPU. It is the paper's Algorithm 1 with the linear form of the benefit, and with the ordinary gradient where
    the paper has one taken at each weight's unserved value. Fields that the paper gives no meaning are refused.
    `param` is rebuilt from the state, so its first value and `weight_decay_factor` have no lasting effect.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.1, l2: _Hyper = 0, lr_power: _Hyper = -0.5,
        min_servable_mdl_benefit: _Hyper = 0, mdl_mix_in_margin: _Hyper = 0, mdl_benefit_rampup_coeff: _Hyper = 1,
        mdl_min_weight: _Hyper = 0, benefit_revisit_scale: _Hyper = 0, max_event_benefit: _Hyper = 0,
        max_total_benefit: _Hyper = 0, mdl_hard_limit: _Hyper = 0, hard_limit_min_benefit: bool = False,
        mdl_regularize: bool = False, initial_accumulator: _Hyper = 0.1, initial_weight: _Hyper = 0,
        initial_benefit: _Hyper = 0, *, in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class TpuMomentum(Optimizer):
    """Momentum for embedding tables (Polyak, 1964). Follows TensorFlow's MomentumParameters for TPU embeddings."""
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.001, momentum: _Hyper = 0.9, use_nesterov: bool = False,
        initial_accum: _Hyper = 0, *, in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class TpuProximalAdagrad(Optimizer):
    """Adagrad for embedding tables, with proximal L1 and L2 penalties (Duchi and Singer, 2009).

    Follows TensorFlow's ProximalAdagradParameters for TPU embeddings.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.001, l1: _Hyper = 0, l2: _Hyper = 0, initial_accumulator: _Hyper = 0.1, *,
        in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class TpuRMSprop(Optimizer):
    """RMSProp for embedding tables (Tieleman and Hinton, 2012).

    Follows TensorFlow's RmsPropParameters for TPU embeddings.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.001, rho: _Hyper = 0.9, momentum: _Hyper = 0, epsilon: _Hyper = 1e-10,
        initial_ms: _Hyper = 1, initial_mom: _Hyper = 0, *, in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class TpuSGD(Optimizer):
    """Gradient descent for embedding tables (Robbins and Monro, 1951).

    Follows TensorFlow's StochasticGradientDescentParameters for TPU embeddings.
    """
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.01, *, in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...

class Yogi(Optimizer):
    """Adam with a second moment that changes additively (Zaheer et al., 2018). Follows optax.yogi."""
    def __init__(
        self, params: ParamsT, lr: _Hyper = 0.01, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999),
        eps: _Hyper = 0.001, *, in_backward: Any = False, **shared: Unpack[_Shared],
    ) -> None: ...
