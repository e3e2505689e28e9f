# `make generated` writes this file, from the catalogue and optax 0.2.9.
# fmt: off
# ruff: noqa
import os
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias, TypedDict, Unpack

from jax.typing import ArrayLike

from optgen.optax.state import State as State
from optgen.optax.transformation import Transformation as Transformation
from optgen.optax.switching import from_optax as from_optax

_Hyper: TypeAlias = float | ArrayLike | Callable[[Any], Any] | None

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
    partition_specs: Any

def load(spec: str | os.PathLike[str]) -> Callable[..., Transformation]:
    """Returns the factory for any spec that `optgen.load` takes. It has the spec's own settings, not optax's."""

def __getattr__(name: str) -> Callable[..., Transformation]: ...

def acprop(
    learning_rate: _Hyper, b1: _Hyper = 0.9, b2: _Hyper = 0.999, eps: _Hyper = 1e-16, eps_root: _Hyper = 1e-16,
    weight_decay: _Hyper = 0.0, mask: Any = None, **shared: Unpack[_Shared],
) -> Transformation:
    """optax's acprop, compiled. It also takes optgen's step options and runtime settings, by keyword."""

def adabelief(
    learning_rate: _Hyper, b1: _Hyper = 0.9, b2: _Hyper = 0.999, eps: _Hyper = 1e-16, eps_root: _Hyper = 1e-16,
    weight_decay: _Hyper | Sequence[Any] = None, weight_decay_mask: Any = None, *, nesterov: bool = False,
    **shared: Unpack[_Shared],
) -> Transformation:
    """optax's adabelief, compiled. It also takes optgen's step options and runtime settings, by keyword."""

def adabound(
    learning_rate: _Hyper = 0.001, *, final_lr: _Hyper = 0.1,
    betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999), gamma: _Hyper = 0.001, eps: _Hyper = 1e-08,
    weight_decay: _Hyper = 0, mask: Any = None, ams_bound: bool = ..., weight_decouple: bool = ...,
    fixed_decay: bool = ..., **shared: Unpack[_Shared],
) -> Transformation:
    """Adam whose rates are clipped to bounds that close in on SGD's (Luo et al., 2019). Follows pytorch_optimizer.AdaBound.

    A schedule scales the bounds by its ratio to the largest rate so far. Upstream takes the ratio to the first rate,
    which is the same unless the rate rises.
    """

def adadelta(
    learning_rate: _Hyper = None, rho: _Hyper = 0.9, eps: _Hyper = 1e-06, weight_decay: _Hyper = 0.0,
    weight_decay_mask: Any = None, **shared: Unpack[_Shared],
) -> Transformation:
    """optax's adadelta, compiled. It also takes optgen's step options and runtime settings, by keyword."""

def adafactor(
    learning_rate: _Hyper = None, min_dim_size_to_factor: _Hyper = 128, decay_rate: _Hyper = 0.8,
    decay_offset: _Hyper = 0, multiply_by_parameter_scale: bool = True, clipping_threshold: _Hyper = 1.0,
    momentum: _Hyper | Sequence[Any] = None, dtype_momentum: Any = ..., weight_decay_rate: Any = None,
    eps: _Hyper = 1e-30, factored: bool = True, weight_decay_mask: Any = None, **shared: Unpack[_Shared],
) -> Transformation:
    """optax's adafactor, compiled. It also takes optgen's step options and runtime settings, by keyword."""

def adagc(
    learning_rate: _Hyper = 0.001, *, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999),
    eps: _Hyper = 1e-08, beta: _Hyper = 0.98, lambda_abs: _Hyper = 1, lambda_rel: _Hyper = 1.05,
    warmup_steps: _Hyper = 100, weight_decay: _Hyper = 0.1, mask: Any = None, weight_decouple: bool = ...,
    fixed_decay: bool = ..., **shared: Unpack[_Shared],
) -> Transformation:
    """AdamW that clips each tensor's gradient to its recent norm (Wang et al., 2025). Follows pytorch_optimizer.AdaGC.

    It departs in one thing: the warm-up's joint norm includes the L2 penalty of all tensors, whereas upstream's has
    only that of the tensors stepped so far.
    """

def adagrad(
    learning_rate: _Hyper, initial_accumulator_value: _Hyper = 0.1, eps: _Hyper = 1e-07, **shared: Unpack[_Shared],
) -> Transformation:
    """optax's adagrad, compiled. It also takes optgen's step options and runtime settings, by keyword."""

def adai(
    learning_rate: _Hyper = 0.001, *, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.1, 0.99), eps: _Hyper = 0.001,
    dampening: _Hyper = 1, weight_decay: _Hyper = 0, mask: Any = None, weight_decouple: bool = ...,
    fixed_decay: bool = ..., stable_weight_decay: bool = ..., **shared: Unpack[_Shared],
) -> Transformation:
    """Momentum whose inertia adapts to each weight, in place of its rate (Xie et al., 2022). Follows pytorch_optimizer.Adai."""

def adam(
    learning_rate: _Hyper, b1: _Hyper = 0.9, b2: _Hyper = 0.999, eps: _Hyper = 1e-08, eps_root: _Hyper = 0.0,
    mu_dtype: Any = None, *, nesterov: bool = False, **shared: Unpack[_Shared],
) -> Transformation:
    """optax's adam, compiled. It also takes optgen's step options and runtime settings, by keyword."""

def adam_atan2(
    learning_rate: _Hyper = 0.0001, *, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.99),
    weight_decay: _Hyper = 0, a: _Hyper = 1.27, b: _Hyper = 1, mask: Any = None, **shared: Unpack[_Shared],
) -> Transformation:
    """AdamW with an arctangent for its division, so it needs no epsilon (Everett et al., 2024).

    Follows adam_atan2_pytorch.AdamAtan2, without that package's additions to the paper.
    """

def adam_mini(
    learning_rate: _Hyper = 0.001, *, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999),
    eps: _Hyper = 1e-08, weight_decay: _Hyper = 0, mask: Any = None, query_key_names: Sequence[str] = ...,
    head_dim: int = ..., adam_names: Sequence[str] = ..., stacked: Literal[None, True, False] = ...,
    stacked_names: Sequence[str] = ..., output_axis: Literal[0, -1] = ..., **shared: Unpack[_Shared],
) -> Transformation:
    """AdamW with one second moment for each block of weights (Zhang et al., 2024). Follows the authors' Adam_mini.

    A block is an output neuron, a token's embedding, a whole vector, or an attention head. The authors' package picks
    blocks by fixed names, which are options here. It also exempts norms and biases from decay: use a group for that.
    With outputs first, a tensor of more than two axes has a block for each slice of axis 0, unless it is said to be a stack.
    """

def adamax(
    learning_rate: _Hyper, b1: _Hyper = 0.9, b2: _Hyper = 0.999, eps: _Hyper = 1e-08, **shared: Unpack[_Shared],
) -> Transformation:
    """optax's adamax, compiled. It also takes optgen's step options and runtime settings, by keyword."""

def adamaxw(
    learning_rate: _Hyper, b1: _Hyper = 0.9, b2: _Hyper = 0.999, eps: _Hyper = 1e-08, weight_decay: _Hyper = 0.0001,
    mask: Any = None, **shared: Unpack[_Shared],
) -> Transformation:
    """optax's adamaxw, compiled. It also takes optgen's step options and runtime settings, by keyword."""

def adamod(
    learning_rate: _Hyper = 0.001, *, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.99, 0.9999),
    eps: _Hyper = 1e-08, weight_decay: _Hyper = 0, mask: Any = None, weight_decouple: bool = ...,
    fixed_decay: bool = ..., **shared: Unpack[_Shared],
) -> Transformation:
    """Adam with each weight's rate capped by its own long average (Ding et al., 2019). Follows pytorch_optimizer.AdaMod."""

def adamp(
    learning_rate: _Hyper = 0.001, *, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999),
    eps: _Hyper = 1e-08, delta: _Hyper = 0.1, wd_ratio: _Hyper = 0.1, weight_decay: _Hyper = 0, mask: Any = None,
    nesterov: bool = ..., weight_decouple: bool = ..., fixed_decay: bool = ...,
    stacked: Literal[None, True, False] = ..., stacked_names: Sequence[str] = ..., output_axis: Literal[0, -1] = ...,
    **shared: Unpack[_Shared],
) -> Transformation:
    """Adam that does not lengthen scale-invariant weights (Heo et al., 2021). Follows pytorch_optimizer.AdamP.

    It departs in one thing: an L2 penalty acts on the step, whereas upstream adds it after the gradient has been used.
    """

def adamuon(
    learning_rate: _Hyper = 0.02, *, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.95), eps: _Hyper = 1e-10,
    ns_coefficients: Sequence[_Hyper] | Callable[[Any], Any] = (3.4445, -4.775, 2.0315), weight_decay: _Hyper = 0,
    mask: Any = None, use_adjusted_lr: bool = ..., polar_express: bool = ..., ns_steps: int = ...,
    gram: Literal[None, True, False] = ..., weight_decouple: bool = ..., adamw_names: Sequence[str] = ...,
    use_muon: Literal[None, True, False] = ..., stacked: Literal[None, True, False] = ...,
    stacked_names: Sequence[str] = ..., output_axis: Literal[0, -1] = ..., **shared: Unpack[_Shared],
) -> Transformation:
    """Muon with Adam's second moment of the orthogonal update (Si et al., 2025). Follows pytorch_optimizer.AdaMuon.

    It departs in two things. An oblong matrix is iterated on through its Gram matrix, which changes only the rounding.
    AdamW shares the rate, the betas and the decay, as in the paper: give it a group with `use_muon` false for others.
    """

def adamw(
    learning_rate: _Hyper, b1: _Hyper = 0.9, b2: _Hyper = 0.999, eps: _Hyper = 1e-08, eps_root: _Hyper = 0.0,
    mu_dtype: Any = None, weight_decay: _Hyper = 0.0001, mask: Any = None, *, nesterov: bool = False,
    **shared: Unpack[_Shared],
) -> Transformation:
    """optax's adamw, compiled. It also takes optgen's step options and runtime settings, by keyword."""

def adan(
    learning_rate: _Hyper, b1: _Hyper = 0.98, b2: _Hyper = 0.92, b3: _Hyper = 0.99, eps: _Hyper = 1e-08,
    eps_root: _Hyper = 1e-08, weight_decay: _Hyper = 0.0, mask: Any = None, **shared: Unpack[_Shared],
) -> Transformation:
    """optax's adan, compiled. It also takes optgen's step options and runtime settings, by keyword."""

def adanorm(
    learning_rate: _Hyper = 0.001, *, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.99), r: _Hyper = 0.95,
    eps: _Hyper = 1e-08, weight_decay: _Hyper = 0, mask: Any = None, ams_bound: bool = ..., weight_decouple: bool = ...,
    fixed_decay: bool = ..., **shared: Unpack[_Shared],
) -> Transformation:
    """Adam whose momentum takes each gradient at no less than its recent norm (Dubey et al., 2023).

    Follows pytorch_optimizer.AdaNorm.
    """

def ademamix(
    learning_rate: _Hyper, b1: _Hyper = 0.9, b2: _Hyper = 0.999, b3: _Hyper = 0.9999, alpha: _Hyper = 5.0,
    eps: _Hyper = 1e-08, eps_root: _Hyper = 0.0, mu_dtype: Any = None, weight_decay: _Hyper = 0.0, mask: Any = None,
    **shared: Unpack[_Shared],
) -> Transformation:
    """optax's ademamix, compiled. It also takes optgen's step options and runtime settings, by keyword."""

def adopt(
    learning_rate: _Hyper, b1: _Hyper = 0.9, b2: _Hyper = 0.9999, eps: _Hyper = 1e-06, mu_dtype: Any = None, *,
    nesterov: bool = False, use_clipping: bool = True, clip_value_fn: Any = ..., **shared: Unpack[_Shared],
) -> Transformation:
    """optax's adopt, compiled. It also takes optgen's step options and runtime settings, by keyword."""

def amsgrad(
    learning_rate: _Hyper, b1: _Hyper = 0.9, b2: _Hyper = 0.999, eps: _Hyper = 1e-08, eps_root: _Hyper = 0.0,
    mu_dtype: Any = None, bias_correction_mu: bool = True, bias_correction_nu: bool = True, **shared: Unpack[_Shared],
) -> Transformation:
    """optax's amsgrad, compiled. It also takes optgen's step options and runtime settings, by keyword."""

def apollo(
    learning_rate: _Hyper = 0.01, *, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999), eps: _Hyper = 1e-06,
    scale: _Hyper = 1, weight_decay: _Hyper = 0, mask: Any = None, correct_bias: bool = ..., rank: int = ...,
    update_proj_gap: int = ..., scale_type: Literal['tensor', 'channel'] = ...,
    projection_type: Literal['std', 'reverse_std', 'left', 'right'] = ..., weight_decouple: bool = ...,
    fixed_decay: bool = ..., adamw_names: Sequence[str] = ..., use_adamw: Literal[None, True, False] = ...,
    stacked: Literal[None, True, False] = ..., stacked_names: Sequence[str] = ..., output_axis: Literal[0, -1] = ...,
    **shared: Unpack[_Shared],
) -> Transformation:
    """The gradient, scaled as Adam would scale a small random projection of it, to save memory (Zhu et al., 2025).

    Follows pytorch_optimizer.APOLLO, and departs in three things. It scales the whole gradient, as the paper does,
    whereas upstream scales the projection and maps it back. Every matrix, stack and kernel is projected, and not only
    the matrices of a group with a `rank`. An update of zero does not limit the next one, which upstream takes thousands
    of steps to grow back.
    """

def asgd(
    learning_rate: _Hyper = 0.01, *, lambd: _Hyper = 0.0001, alpha: _Hyper = 0.75, t0: _Hyper = 1000000.0,
    weight_decay: _Hyper = 0, mask: Any = None, **shared: Unpack[_Shared],
) -> Transformation:
    """Averaged stochastic gradient descent (Polyak and Juditsky, 1992). Follows torch.optim.ASGD.

    `opt.eval()` swaps in the average.
    """

def came(
    learning_rate: _Hyper = 0.0002, *, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999, 0.9999),
    eps1: _Hyper = 1e-30, eps2: _Hyper = 1e-16, clip_threshold: _Hyper = 1, weight_decay: _Hyper = 0, mask: Any = None,
    ams_bound: bool = ..., weight_decouple: bool = ..., fixed_decay: bool = ..., **shared: Unpack[_Shared],
) -> Transformation:
    """Adafactor with momentum, which steps further where the two agree (Luo et al., 2023). Follows pytorch_optimizer.CAME.

    It departs in one thing: `ams_bound` divides by the root of the largest second moment, and not by its fourth root.
    """

def cautious_adamw(
    learning_rate: _Hyper = 0.001, *, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999),
    eps: _Hyper = 1e-08, weight_decay: _Hyper = 0.01, mask: Any = None, **shared: Unpack[_Shared],
) -> Transformation:
    """AdamW that moves only where the momentum agrees with the gradient (Liang et al., 2024).

    Follows timm's AdamW with `caution=True`.
    """

def classical_momentum(
    learning_rate: _Hyper = 0.01, *, momentum: _Hyper = 0.9, nesterov: bool = ..., **shared: Unpack[_Shared],
) -> Transformation:
    """Momentum with the rate inside the velocity (Sutskever et al., 2013). Follows Keras's SGD.

    It equals sgd and declearn_momentum while the rate is constant. When the rate changes, past steps keep their size.
    """

def cocob(
    learning_rate: _Hyper = 1.0, alpha: _Hyper = 100.0, eps: _Hyper = 1e-08, weight_decay: _Hyper = 0.0,
    mask: Any = None, **shared: Unpack[_Shared],
) -> Transformation:
    """optax's cocob, compiled. It also takes optgen's step options and runtime settings, by keyword."""

def dadapt_adagrad(
    learning_rate: _Hyper = 1, *, d0: _Hyper = 1e-06, growth_rate: _Hyper = ..., momentum: _Hyper = 0, eps: _Hyper = 0,
    weight_decay: _Hyper = 0, mask: Any = None, weight_decouple: bool = ..., fixed_decay: bool = ...,
    **shared: Unpack[_Shared],
) -> Transformation:
    """Adagrad that estimates its own rate (Defazio and Mishchenko, 2023). Follows pytorch_optimizer.DAdaptAdaGrad.

    It departs in one thing: each group has its own `lr`.
    """

def dadapt_adamw(
    learning_rate: _Hyper = 1.0, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999), eps: _Hyper = 1e-08,
    estim_lr0: _Hyper = 1e-06, weight_decay: _Hyper = 0.0, weight_decay_mask: Any = None, **shared: Unpack[_Shared],
) -> Transformation:
    """optax's dadapt_adamw, compiled. It also takes optgen's step options and runtime settings, by keyword."""

def dadapt_adan(
    learning_rate: _Hyper = 1, *, d0: _Hyper = 1e-06, growth_rate: _Hyper = ...,
    betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.98, 0.92, 0.99), eps: _Hyper = 1e-08, weight_decay: _Hyper = 0,
    mask: Any = None, weight_decouple: bool = ..., **shared: Unpack[_Shared],
) -> Transformation:
    """Adan that estimates its own rate (Defazio and Mishchenko, 2023). Follows pytorch_optimizer.DAdaptAdan.

    It departs in two things. The second moment averages squares, as in Adan, whereas upstream's averages fourth powers.
    Each group has its own `lr`.
    """

def dadapt_lion(
    learning_rate: _Hyper = 1, *, d0: _Hyper = 1e-06, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999),
    weight_decay: _Hyper = 0, mask: Any = None, weight_decouple: bool = ..., fixed_decay: bool = ...,
    **shared: Unpack[_Shared],
) -> Transformation:
    """Lion that estimates its own rate (Defazio and Mishchenko, 2023). Follows pytorch_optimizer.DAdaptLion.

    It departs in one thing: each group has its own `lr`.
    """

def dadapt_sgd(
    learning_rate: _Hyper = 1, *, d0: _Hyper = 1e-06, growth_rate: _Hyper = ..., momentum: _Hyper = 0.9,
    weight_decay: _Hyper = 0, mask: Any = None, weight_decouple: bool = ..., fixed_decay: bool = ...,
    **shared: Unpack[_Shared],
) -> Transformation:
    """SGD that estimates its own rate (Defazio and Mishchenko, 2023). Follows pytorch_optimizer.DAdaptSGD.

    It departs in one thing: each group has its own `lr`.
    """

def declearn_momentum(
    learning_rate: _Hyper = 0.01, *, beta: _Hyper = 0.9, w_decay: _Hyper = 0, nesterov: bool = ...,
    **shared: Unpack[_Shared],
) -> Transformation:
    """Momentum with the rate outside the velocity (Polyak, 1964). Follows declearn's Optimizer with MomentumModule."""

def diffgrad(
    learning_rate: _Hyper = 0.001, *, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999),
    eps: _Hyper = 1e-08, n_sma_threshold: _Hyper = 5, weight_decay: _Hyper = 0, mask: Any = None, rectify: bool = ...,
    degenerated_to_sgd: bool = ..., ams_bound: bool = ..., weight_decouple: bool = ..., fixed_decay: bool = ...,
    **shared: Unpack[_Shared],
) -> Transformation:
    """Adam that slows down where the gradient hardly changes (Dubey et al., 2019). Follows pytorch_optimizer.DiffGrad."""

def dion(
    learning_rate: _Hyper = 0.01, *, mu: _Hyper = 0.95, weight_decay: _Hyper = 0.01, epsilon: _Hyper = 1e-08,
    betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.95), mask: Any = None, rank: int = ...,
    adamw_names: Sequence[str] = ..., use_adamw: Literal[None, True, False] = ...,
    stacked: Literal[None, True, False] = ..., stacked_names: Sequence[str] = ..., output_axis: Literal[0, -1] = ...,
    **shared: Unpack[_Shared],
) -> Transformation:
    """An orthonormal update of low rank, from one round of power iteration on the momentum (Ahn et al., 2025).

    Follows the paper's first algorithm, with the settings of the authors' simple version. What an update leaves out stays
    in the momentum.
    """

def dog(
    learning_rate: _Hyper = 1.0, init_step: Any = ('heuristic', 1e-06), eps: _Hyper = 1e-08,
    weight_decay: _Hyper | Sequence[Any] = None, mask: Any = None, **shared: Unpack[_Shared],
) -> Transformation:
    """optax's dog, compiled. It also takes optgen's step options and runtime settings, by keyword."""

def dowg(
    learning_rate: _Hyper = 1.0, init_estim_sq_dist: _Hyper | Sequence[Any] = None, eps: _Hyper = 0.0001,
    weight_decay: _Hyper | Sequence[Any] = None, mask: Any = None, **shared: Unpack[_Shared],
) -> Transformation:
    """optax's dowg, compiled. It also takes optgen's step options and runtime settings, by keyword."""

def fromage(
    learning_rate: _Hyper, min_norm: _Hyper = 1e-06, **shared: Unpack[_Shared],
) -> Transformation:
    """optax's fromage, compiled. It also takes optgen's step options and runtime settings, by keyword."""

def galore(
    learning_rate: _Hyper, rank: int = 128, update_proj_gap: int = 200, scale: _Hyper = 1.0, base_optimizer: Any = None,
    weight_decay: _Hyper = 0.0, mask: Any = None, weight_dimension_numbers: Any = None, *,
    stacked: Literal[None, True, False] = ..., stacked_names: Sequence[str] = ..., **shared: Unpack[_Shared],
) -> Transformation:
    """optax's galore, compiled. It also takes optgen's step options and runtime settings, by keyword."""

def grams(
    learning_rate: _Hyper = 0.001, *, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999),
    eps: _Hyper = 1e-06, weight_decay: _Hyper = 0, mask: Any = None, weight_decouple: bool = ...,
    **shared: Unpack[_Shared],
) -> Transformation:
    """Adam's step size, in the direction of the gradient's sign (Cao et al., 2024). Follows pytorch_optimizer.Grams.

    It departs in one thing: an L2 penalty acts on the step, whereas upstream adds it after the gradient has been used.
    """

def hf_adam_weight_decay(
    learning_rate: _Hyper = 0.001, *, beta_1: _Hyper = 0.9, beta_2: _Hyper = 0.999, epsilon: _Hyper = 1e-07,
    weight_decay_rate: _Hyper = 0, clipnorm: _Hyper | Sequence[Any] = None,
    global_clipnorm: _Hyper | Sequence[Any] = None, amsgrad: bool = ..., include_in_weight_decay: Sequence[str] = ...,
    exclude_from_weight_decay: Sequence[str] = ..., **shared: Unpack[_Shared],
) -> Transformation:
    """Keras's Adam with decoupled weight decay, chosen by name (Loshchilov and Hutter, 2019).

    Follows transformers' AdamWeightDecay. Names are matched by regular expressions, as they were up to version 4.52.
    A sparse gradient is clipped after its repeated rows are summed, not before.
    """

def kl_soap(
    learning_rate: _Hyper = 0.0001, *, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.98),
    shampoo_beta: _Hyper | Sequence[Any] = None, eps: _Hyper = 1e-09, weight_decay: _Hyper = 0.01,
    init_factor: _Hyper = 0.001, max_preconditioner_value: _Hyper = 4000, mask: Any = None,
    precondition_frequency: int = ..., max_precondition_dim: int = ..., adamw_names: Sequence[str] = ...,
    use_adamw: Literal[None, True, False] = ..., stacked: Literal[None, True, False] = ...,
    stacked_names: Sequence[str] = ..., output_axis: Literal[0, -1] = ..., **shared: Unpack[_Shared],
) -> Transformation:
    """SOAP with each side's factor estimated from gradients that the other side has whitened (Lin et al., 2025).

    Follows pytorch_optimizer.KLSOAP, which has no bias corrections. A matrix's first step only finds the bases. It departs
    in how it takes other shapes: a kernel is one matrix, and beside a side that is too long the other keeps its basis.
    """

def lamb(
    learning_rate: _Hyper, b1: _Hyper = 0.9, b2: _Hyper = 0.999, eps: _Hyper = 1e-06, eps_root: _Hyper = 0.0,
    weight_decay: _Hyper = 0.0, mask: Any = None, **shared: Unpack[_Shared],
) -> Transformation:
    """optax's lamb, compiled. It also takes optgen's step options and runtime settings, by keyword."""

def laprop(
    learning_rate: _Hyper = 0.0004, *, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999),
    eps: _Hyper = 1e-15, steps_before_using_centered: _Hyper = 10, weight_decay: _Hyper = 0, mask: Any = None,
    centered: bool = ..., ams_bound: bool = ..., weight_decouple: bool = ..., fixed_decay: bool = ...,
    **shared: Unpack[_Shared],
) -> Transformation:
    """Momentum of gradients that are already divided by their scale (Ziyin et al., 2020). Follows pytorch_optimizer.LaProp.

    It departs in two things. A rate of 0 stops the weights, whereas upstream's coast on. An L2 penalty acts on the
    step, whereas upstream adds it after the gradient has been used.
    """

def lars(
    learning_rate: _Hyper, weight_decay: _Hyper = 0.0, weight_decay_mask: Any = True, trust_coefficient: _Hyper = 0.001,
    eps: _Hyper = 0.0, trust_ratio_mask: Any = True, momentum: _Hyper = 0.9, nesterov: bool = False,
    **shared: Unpack[_Shared],
) -> Transformation:
    """optax's lars, compiled. It also takes optgen's step options and runtime settings, by keyword."""

def lion(
    learning_rate: _Hyper, b1: _Hyper = 0.9, b2: _Hyper = 0.99, mu_dtype: Any = None, weight_decay: _Hyper = 0.001,
    mask: Any = None, **shared: Unpack[_Shared],
) -> Transformation:
    """optax's lion, compiled. It also takes optgen's step options and runtime settings, by keyword."""

def lookahead(
    learning_rate: _Hyper = 0.001, *, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999),
    eps: _Hyper = 1e-08, weight_decay: _Hyper = 0, sync_period: _Hyper = 5, slow_step_size: _Hyper = 0.5,
    mask: Any = None, **shared: Unpack[_Shared],
) -> Transformation:
    """Adam, drawn back every few steps towards slowly moving weights (Zhang et al., 2019).

    Follows optax.lookahead around optax.adamw. `opt.eval()` swaps in the slow weights.
    """

def madgrad(
    learning_rate: _Hyper, momentum: _Hyper = 0.9, weight_decay: _Hyper = 0.0, eps: _Hyper = 1e-06,
    **shared: Unpack[_Shared],
) -> Transformation:
    """optax's madgrad, compiled. It also takes optgen's step options and runtime settings, by keyword."""

def mars(
    learning_rate: _Hyper = 0.003, *, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.95, 0.99),
    eps: _Hyper = 1e-08, weight_decay: _Hyper = 0, gamma: _Hyper = 0.025, lr_1d_factor: _Hyper = 1,
    betas_1d: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.95), weight_decay_1d: _Hyper = 0.1, mask: Any = None,
    optimize_1d: bool = ..., **shared: Unpack[_Shared],
) -> Transformation:
    """AdamW on a gradient whose variance is reduced by the previous one (Yuan et al., 2024).

    This is the paper's approximate MARS-AdamW. Follows pytorch_optimizer.MARS, but with `eps` placed as in AdamW, and
    with the rate of vectors as a factor, so that it follows a schedule.
    """

def momo(
    learning_rate: _Hyper = 1.0, beta: _Hyper = 0.9, lower_bound: _Hyper = 0.0, weight_decay: _Hyper = 0.0,
    adapt_lower_bound: bool = False, **shared: Unpack[_Shared],
) -> Transformation:
    """optax's momo, compiled. It also takes optgen's step options and runtime settings, by keyword."""

def momo_adam(
    learning_rate: _Hyper = 0.01, b1: _Hyper = 0.9, b2: _Hyper = 0.999, eps: _Hyper = 1e-08, lower_bound: _Hyper = 0.0,
    weight_decay: _Hyper = 0.0, adapt_lower_bound: bool = False, **shared: Unpack[_Shared],
) -> Transformation:
    """optax's momo_adam, compiled. It also takes optgen's step options and runtime settings, by keyword."""

def muon(
    learning_rate: _Hyper, ns_coeffs: Any = (3.4445, -4.775, 2.0315), ns_steps: int = 5, beta: _Hyper = 0.95,
    eps: _Hyper = 1e-08, weight_decay: _Hyper = 0.0, weight_decay_mask: Any = None, mu_dtype: Any = None, *,
    nesterov: bool = True, adaptive: bool = False,
    preconditioning: Literal['frobenius', 'aol', 'schatten'] = 'frobenius', adam_b1: _Hyper = 0.9,
    adam_b2: _Hyper = 0.999, adam_eps_root: _Hyper = 0.0, adam_weight_decay: _Hyper = 0.0,
    adam_learning_rate: _Hyper | Sequence[Any] = None, muon_weight_dimension_numbers: Any = None,
    consistent_rms: _Hyper | Sequence[Any] = None, stacked: Literal[None, True, False] = ...,
    stacked_names: Sequence[str] = ..., **shared: Unpack[_Shared],
) -> Transformation:
    """optax's muon, compiled. It also takes optgen's step options and runtime settings, by keyword."""

def muon_adamw(
    learning_rate: _Hyper = 0.001, *, weight_decay: _Hyper = 0.1, momentum: _Hyper = 0.95,
    ns_coefficients: Sequence[_Hyper] | Callable[[Any], Any] = (3.4445, -4.775, 2.0315),
    betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.95), eps: _Hyper = 1e-08, mask: Any = None,
    nesterov: bool = ..., ns_steps: int = ..., adjust_lr_fn: Literal['original', 'match_rms_adamw'] = ...,
    gram: bool = ..., adamw_names: Sequence[str] = ..., use_muon: Literal[None, True, False] = ...,
    output_axis: Literal[0, -1] = ..., stacked: Literal[None, True, False] = ..., stacked_names: Sequence[str] = ...,
    polar_express: bool = ..., **shared: Unpack[_Shared],
) -> Transformation:
    """Muon for matrices and convolution kernels, and AdamW for the rest, at one rate (Liu et al., 2025).

    The halves follow torch.optim.Muon and torch.optim.AdamW. A shape does not tell an embedding or an output layer from
    a hidden matrix: list those in `adamw_names`, or put them in a group with `use_muon` false.
    """

def nadam(
    learning_rate: _Hyper, b1: _Hyper = 0.9, b2: _Hyper = 0.999, eps: _Hyper = 1e-08, eps_root: _Hyper = 0.0,
    mu_dtype: Any = None, *, nesterov: bool = True, **shared: Unpack[_Shared],
) -> Transformation:
    """optax's nadam, compiled. It also takes optgen's step options and runtime settings, by keyword."""

def nadamw(
    learning_rate: _Hyper, b1: _Hyper = 0.9, b2: _Hyper = 0.999, eps: _Hyper = 1e-08, eps_root: _Hyper = 0.0,
    mu_dtype: Any = None, weight_decay: _Hyper = 0.0001, mask: Any = None, *, nesterov: bool = True,
    **shared: Unpack[_Shared],
) -> Transformation:
    """optax's nadamw, compiled. It also takes optgen's step options and runtime settings, by keyword."""

def nero(
    learning_rate: _Hyper = 0.01, *, beta: _Hyper = 0.999, eps: _Hyper = 1e-08, constraints: bool = ...,
    stacked: Literal[None, True, False] = ..., stacked_names: Sequence[str] = ..., output_axis: Literal[0, -1] = ...,
    **shared: Unpack[_Shared],
) -> Transformation:
    """Turns each neuron by a set angle, and keeps it balanced (Liu et al., 2021). Follows pytorch_optimizer.Nero."""

def noisy_sgd(
    learning_rate: _Hyper, eta: _Hyper = 0.01, gamma: _Hyper = 0.55, key: Any = None, **shared: Unpack[_Shared],
) -> Transformation:
    """optax's noisy_sgd, compiled. It also takes optgen's step options and runtime settings, by keyword."""

def normuon(
    learning_rate: _Hyper = 0.02, *, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.95, 0.95), eps: _Hyper = 1e-10,
    weight_decay: _Hyper = 0, ns_coefficients: Sequence[_Hyper] | Callable[[Any], Any] = (3.4445, -4.775, 2.0315),
    mask: Any = None, nesterov: bool = ..., ns_steps: int = ...,
    adjust_lr_fn: Literal['original', 'match_rms_adamw'] = ..., gram: bool = ...,
    stacked: Literal[None, True, False] = ..., stacked_names: Sequence[str] = ..., output_axis: Literal[0, -1] = ...,
    polar_express: bool = ..., **shared: Unpack[_Shared],
) -> Transformation:
    """Muon with each neuron's update normalized by its second moment (Li et al., 2025).

    Follows the authors' NorMuon, which keeps the norm of Muon's update. The neurons are a matrix's outputs.
    """

def novograd(
    learning_rate: _Hyper, b1: _Hyper = 0.9, b2: _Hyper = 0.25, eps: _Hyper = 1e-06, eps_root: _Hyper = 0.0,
    weight_decay: _Hyper = 0.0, **shared: Unpack[_Shared],
) -> Transformation:
    """optax's novograd, compiled. It also takes optgen's step options and runtime settings, by keyword."""

def optimistic_adam(
    learning_rate: _Hyper, optimism: Any = None, b1: _Hyper = 0.9, b2: _Hyper = 0.999, eps: _Hyper = 1e-08,
    eps_root: _Hyper = 0.0, mu_dtype: Any = None, *, nesterov: bool = True, **shared: Unpack[_Shared],
) -> Transformation:
    """optax's optimistic_adam, compiled. It also takes optgen's step options and runtime settings, by keyword."""

def optimistic_adam_v2(
    learning_rate: _Hyper, *, alpha: _Hyper = 1.0, beta: _Hyper = 1.0, b1: _Hyper = 0.9, b2: _Hyper = 0.999,
    eps: _Hyper = 1e-08, eps_root: _Hyper = 0.0, mu_dtype: Any = None, nesterov: bool = True, **shared: Unpack[_Shared],
) -> Transformation:
    """optax's optimistic_adam_v2, compiled. It also takes optgen's step options and runtime settings, by keyword."""

def optimistic_gradient_descent(
    learning_rate: _Hyper, alpha: _Hyper = 1.0, beta: _Hyper = 1.0, **shared: Unpack[_Shared],
) -> Transformation:
    """optax's optimistic_gradient_descent, compiled. It also takes optgen's step options and runtime settings, by keyword."""

def ort_adamw(
    learning_rate: _Hyper = 0.001, *, alpha: _Hyper = 0.9, beta: _Hyper = 0.999, epsilon: _Hyper = 1e-08,
    weight_decay: _Hyper = 0.01, mask: Any = None, adam_mode: Literal[0, 1] = ..., correct_bias: Literal[0, 1] = ...,
    **shared: Unpack[_Shared],
) -> Transformation:
    """AdamW in ONNX Runtime's two modes (Loshchilov and Hutter, 2019). Follows com.microsoft.AdamWOptimizer.

    `step(grads, update_signal=flag)` does nothing if the flag is false, and returns whether it updated.
    """

def partial_rowwise_adam(
    learning_rate: _Hyper = 0.01, *, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999), eps: _Hyper = 1e-08,
    weight_decay: _Hyper = 0, mask: Any = None, **shared: Unpack[_Shared],
) -> Transformation:
    """AdamW with one second moment for each row of a table (Mudigere et al., 2022).

    Follows FBGEMM's partial row-wise Adam. The bias corrections count the table's steps, not the row's.
    """

def polyak_sgd(
    max_learning_rate: _Hyper = 1.0, scaling: _Hyper = 1.0, f_min: _Hyper = 0.0, eps: _Hyper = 0.0,
    variant: Literal['sps', 'sps+'] = 'sps', **shared: Unpack[_Shared],
) -> Transformation:
    """optax's polyak_sgd, compiled. It also takes optgen's step options and runtime settings, by keyword."""

def prodigy(
    learning_rate: _Hyper = 1.0, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999),
    beta3: _Hyper | Sequence[Any] = None, eps: _Hyper = 1e-08, estim_lr0: _Hyper = 1e-06, estim_lr_coef: _Hyper = 1.0,
    weight_decay: _Hyper = 0.0, safeguard_warmup: bool = False, weight_decay_mask: Any = None,
    **shared: Unpack[_Shared],
) -> Transformation:
    """optax's prodigy, compiled. It also takes optgen's step options and runtime settings, by keyword."""

def psgd_kron(
    learning_rate: _Hyper = 0.001, *, momentum: _Hyper = 0.9, weight_decay: _Hyper = 0,
    pre_conditioner_update_probability: _Hyper | Sequence[Any] = None, precondition_lr: _Hyper = 0.1,
    adamw_betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999), mask: Any = None, weight_decouple: bool = ...,
    momentum_into_precondition_update: bool = ..., max_size_triangular: int = ...,
    memory_save_mode: Literal[None, 'one_diag', 'smart_one_diag', 'all_diag'] = ..., adamw_names: Sequence[str] = ...,
    use_adamw: Literal[None, True, False] = ..., stacked: Literal[None, True, False] = ...,
    stacked_names: Sequence[str] = ..., output_axis: Literal[0, -1] = ..., **shared: Unpack[_Shared],
) -> Transformation:
    """Momentum, whitened by a Kronecker product of triangles that are fitted by gradient steps (Li, 2018).

    Follows pytorch_optimizer.Kron. It departs in these things. A kernel is one matrix. The two factors' sizes are balanced
    at every fit, and not at random, which changes only the rounding. Vectors go to AdamW; with `use_adamw` false they have
    a diagonal factor, as upstream. The fit sees noise of 1e-15, or else a long run of zero gradients would grow the
    factors until the next gradient overflows.
    """

def qhadam(
    learning_rate: _Hyper = 0.001, *, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999),
    nus: Sequence[_Hyper] | Callable[[Any], Any] = (1, 1), eps: _Hyper = 1e-08, weight_decay: _Hyper = 0,
    mask: Any = None, weight_decouple: bool = ..., fixed_decay: bool = ..., **shared: Unpack[_Shared],
) -> Transformation:
    """Adam with each moment blended with the newest gradient (Ma and Yarats, 2019). Follows pytorch_optimizer.QHAdam."""

def qhm(
    learning_rate: _Hyper = 0.001, *, momentum: _Hyper = 0, nu: _Hyper = 1, weight_decay: _Hyper = 0, mask: Any = None,
    weight_decouple: bool = ..., fixed_decay: bool = ..., **shared: Unpack[_Shared],
) -> Transformation:
    """A blend of momentum and plain SGD (Ma and Yarats, 2019). Follows pytorch_optimizer.QHM."""

def radam(
    learning_rate: _Hyper, b1: _Hyper = 0.9, b2: _Hyper = 0.999, eps: _Hyper = 1e-08, eps_root: _Hyper = 0.0,
    threshold: _Hyper = 5.0, *, nesterov: bool = False, **shared: Unpack[_Shared],
) -> Transformation:
    """optax's radam, compiled. It also takes optgen's step options and runtime settings, by keyword."""

def ranger(
    learning_rate: _Hyper = 0.001, *, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.95, 0.999),
    eps: _Hyper = 1e-05, alpha: _Hyper = 0.5, k: _Hyper = 6, n_sma_threshold: _Hyper = 5, weight_decay: _Hyper = 0,
    mask: Any = None, degenerated_to_sgd: bool = ..., use_gc: bool = ..., gc_conv_only: bool = ...,
    weight_decouple: bool = ..., fixed_decay: bool = ..., stacked: Literal[None, True, False] = ...,
    stacked_names: Sequence[str] = ..., output_axis: Literal[0, -1] = ..., **shared: Unpack[_Shared],
) -> Transformation:
    """RAdam with Lookahead, on centralized gradients (Wright, 2019). Follows pytorch_optimizer.Ranger.

    It departs in one thing: until the variance can be rectified the weights wait, whereas upstream's climb the
    gradient.
    """

def rmsprop(
    learning_rate: _Hyper, decay: _Hyper = 0.9, eps: _Hyper = 1e-08, initial_scale: _Hyper = 0.0,
    eps_in_sqrt: bool = True, centered: bool = False, momentum: _Hyper | Sequence[Any] = None, nesterov: bool = False,
    bias_correction: bool = False, **shared: Unpack[_Shared],
) -> Transformation:
    """optax's rmsprop, compiled. It also takes optgen's step options and runtime settings, by keyword."""

def rowwise_adagrad(
    learning_rate: _Hyper = 0.01, *, lr_decay: _Hyper = 0, weight_decay: _Hyper = 0,
    initial_accumulator_value: _Hyper = 0, eps: _Hyper = 1e-10, mask: Any = None, **shared: Unpack[_Shared],
) -> Transformation:
    """Adagrad with one accumulator for each row of a table (Mudigere et al., 2022).

    Follows FBGEMM's exact row-wise Adagrad, with the settings of torch.optim.Adagrad.
    """

def rprop(
    learning_rate: _Hyper, eta_minus: _Hyper = 0.5, eta_plus: _Hyper = 1.2, min_step_size: _Hyper = 1e-06,
    max_step_size: _Hyper = 50.0, **shared: Unpack[_Shared],
) -> Transformation:
    """optax's rprop, compiled. It also takes optgen's step options and runtime settings, by keyword."""

def schedule_free_adamw(
    learning_rate: _Hyper = 0.0025, warmup_steps: Any = None, b1: _Hyper = 0.9, b2: _Hyper = 0.999, eps: _Hyper = 1e-08,
    weight_decay: _Hyper = 0.0, weight_lr_power: _Hyper = 2.0, state_dtype: Any = None, *,
    grad_scale: _Hyper | Sequence[Any] = ..., skip_nonfinite: bool = ..., stats: bool = ..., maximize: bool = ...,
    max_grad_norm: _Hyper | Sequence[Any] = ..., gradient_clipping_limits: _Hyper | Sequence[Any] = ...,
    weight_decay_factor: _Hyper | Sequence[Any] = ..., clipping_limits: _Hyper | Sequence[Any] = ...,
    ema_decay: _Hyper | Sequence[Any] = ..., seed: int = ..., master_weights: bool = ..., matmul_dtype: Any = ...,
    lazy: bool | str | None = ..., use_gradient_accumulation: bool = ..., partition_specs: Any = ...,
) -> Transformation:
    """optax's schedule_free_adamw, compiled. It also takes optgen's step options and runtime settings, by keyword."""

def schedule_free_radam(
    learning_rate: _Hyper = 0.0025, *, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999),
    eps: _Hyper = 1e-08, weight_decay: _Hyper = 0, r: _Hyper = 0, weight_lr_power: _Hyper = 2, mask: Any = None,
    silent_sgd_phase: bool = ..., **shared: Unpack[_Shared],
) -> Transformation:
    """RAdam with averaging in place of a schedule, so it needs no warm-up either (Defazio et al., 2024).

    Follows pytorch_optimizer.ScheduleFreeRAdam. Without `silent_sgd_phase` the first steps have the rate `lr`, as in
    the authors' package, whereas pytorch_optimizer's have a rate of 1. `opt.eval()` swaps in the average, which is the
    one to evaluate and save.
    """

def schedule_free_sgd(
    learning_rate: _Hyper = 1.0, warmup_steps: Any = None, b1: _Hyper = 0.9,
    weight_decay: _Hyper | Sequence[Any] = None, weight_lr_power: _Hyper = 2.0, state_dtype: Any = None, *,
    grad_scale: _Hyper | Sequence[Any] = ..., skip_nonfinite: bool = ..., stats: bool = ..., maximize: bool = ...,
    max_grad_norm: _Hyper | Sequence[Any] = ..., gradient_clipping_limits: _Hyper | Sequence[Any] = ...,
    weight_decay_factor: _Hyper | Sequence[Any] = ..., clipping_limits: _Hyper | Sequence[Any] = ...,
    ema_decay: _Hyper | Sequence[Any] = ..., seed: int = ..., master_weights: bool = ..., matmul_dtype: Any = ...,
    lazy: bool | str | None = ..., use_gradient_accumulation: bool = ..., partition_specs: Any = ...,
) -> Transformation:
    """optax's schedule_free_sgd, compiled. It also takes optgen's step options and runtime settings, by keyword."""

def scion(
    learning_rate: _Hyper = 0.001, *, momentum: _Hyper = 0.1, scale: _Hyper = 1,
    ns_coefficients: Sequence[_Hyper] | Callable[[Any], Any] = (3.4445, -4.775, 2.0315), weight_decay: _Hyper = 0,
    adamw_betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999), mask: Any = None, constraint: bool = ...,
    norm_type: Literal['spectral', 'sign', 'col', 'row'] = ..., normalize: Literal[None, True, False] = ...,
    max_scale: bool = ..., polar_express: bool = ..., ns_steps: int = ..., gram: Literal[None, True, False] = ...,
    weight_decouple: bool = ..., adamw_names: Sequence[str] = ..., use_adamw: Literal[None, True, False] = ...,
    stacked: Literal[None, True, False] = ..., stacked_names: Sequence[str] = ..., output_axis: Literal[0, -1] = ...,
    **shared: Unpack[_Shared],
) -> Transformation:
    """Steps to the point of a norm's ball that best matches the momentum (Pethick et al., 2025).

    Follows pytorch_optimizer.SCION, and leaves the weights' first values to you. It departs in these things. Norms are given
    by name, and their arguments are options; a transposed one is the other `output_axis`. An oblong matrix is iterated on
    through its Gram matrix, which changes only the rounding. Vectors go to AdamW; with `use_adamw` false they are divided by
    their root mean square, as upstream.
    """

def sgd(
    learning_rate: _Hyper, momentum: _Hyper | Sequence[Any] = None, nesterov: bool = False,
    accumulator_dtype: Any = None, **shared: Unpack[_Shared],
) -> Transformation:
    """optax's sgd, compiled. It also takes optgen's step options and runtime settings, by keyword."""

def sgdp(
    learning_rate: _Hyper = 0.001, *, momentum: _Hyper = 0, dampening: _Hyper = 0, eps: _Hyper = 1e-08,
    delta: _Hyper = 0.1, wd_ratio: _Hyper = 0.1, weight_decay: _Hyper = 0, mask: Any = None, nesterov: bool = ...,
    weight_decouple: bool = ..., fixed_decay: bool = ..., stacked: Literal[None, True, False] = ...,
    stacked_names: Sequence[str] = ..., output_axis: Literal[0, -1] = ..., **shared: Unpack[_Shared],
) -> Transformation:
    """Momentum that does not lengthen scale-invariant weights (Heo et al., 2021). Follows pytorch_optimizer.SGDP.

    It departs in one thing: an L2 penalty acts on the step, whereas upstream adds it after the gradient has been used.
    """

def sgld(
    learning_rate: _Hyper = 0.001, *, weight_decay: _Hyper = 0, temperature: _Hyper = 1, mask: Any = None,
    **shared: Unpack[_Shared],
) -> Transformation:
    """Stochastic gradient Langevin dynamics, which samples weights instead of converging (Welling and Teh, 2011).

    Follows the paper, whose step size is 2 * lr. As lr falls, the weights are drawn from exp(-loss / temperature).
    """

def shampoo(
    learning_rate: _Hyper = 0.001, *, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999),
    diagonal_eps: _Hyper = 1e-10, matrix_eps: _Hyper = 1e-06, weight_decay: _Hyper = 0,
    adamw_betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999), mask: Any = None,
    graft_type: Literal['none', 'sgd', 'adagrad', 'rmsprop', 'sign'] = ..., preconditioning_compute_steps: int = ...,
    statistics_compute_steps: int = ..., start_preconditioning_step: int = ..., block_size: int = ...,
    no_preconditioning_for_layers_with_dim_gt: int = ..., pre_conditioner_type: Literal['all', 'left', 'right'] = ...,
    inverse_exponent_override: int = ..., nesterov: bool = ..., moving_average_for_momentum: bool = ...,
    decoupled_learning_rate: bool = ..., decoupled_weight_decay: bool = ..., adamw_names: Sequence[str] = ...,
    use_adamw: Literal[None, True, False] = ..., stacked: Literal[None, True, False] = ...,
    stacked_names: Sequence[str] = ..., output_axis: Literal[0, -1] = ..., **shared: Unpack[_Shared],
) -> Transformation:
    """Whitens the gradient from both sides, at the step size of a simpler method (Gupta et al., 2018; Anil et al., 2020).

    Follows pytorch_optimizer.ScalableShampoo, whose defaults leave the first 1,000 steps to the graft: lower
    `preconditioning_compute_steps` for a short run. It departs in these things. A kernel is one matrix, and a matrix of at
    most `block_size` elements is not merged into a vector. Beside a side that is too long, the other keeps its
    preconditioner. Roots are exact, and not iterated. Grafts and sides are given by name. Vectors go to AdamW; with
    `use_adamw` false they take the graft's step, as there.
    """

def sign_sgd(
    learning_rate: _Hyper, **shared: Unpack[_Shared],
) -> Transformation:
    """optax's sign_sgd, compiled. It also takes optgen's step options and runtime settings, by keyword."""

def signum(
    learning_rate: _Hyper, beta: _Hyper = 0.9, accumulator_dtype: Any = None, **shared: Unpack[_Shared],
) -> Transformation:
    """optax's signum, compiled. It also takes optgen's step options and runtime settings, by keyword."""

def simplified_ademamix(
    learning_rate: _Hyper, b1: _Hyper = 0.99, b2: _Hyper = 0.95, alpha: _Hyper = 0.0, eps: _Hyper = 1e-08,
    eps_root: _Hyper = 0.0, weight_decay: _Hyper = 0.0, mask: Any = None, **shared: Unpack[_Shared],
) -> Transformation:
    """optax's simplified_ademamix, compiled. It also takes optgen's step options and runtime settings, by keyword."""

def sm3(
    learning_rate: _Hyper, momentum: _Hyper = 0.9, eps: _Hyper = 1e-08, **shared: Unpack[_Shared],
) -> Transformation:
    """optax's sm3, compiled. It also takes optgen's step options and runtime settings, by keyword."""

def soap(
    learning_rate: _Hyper = 0.003, *, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.95, 0.95),
    shampoo_beta: _Hyper | Sequence[Any] = None, eps: _Hyper = 1e-08, weight_decay: _Hyper = 0.01, mask: Any = None,
    precondition_frequency: int = ..., max_precondition_dim: int = ..., correct_bias: bool = ...,
    normalize_gradient: bool = ..., adamw_names: Sequence[str] = ..., use_adamw: Literal[None, True, False] = ...,
    stacked: Literal[None, True, False] = ..., stacked_names: Sequence[str] = ..., output_axis: Literal[0, -1] = ...,
    **shared: Unpack[_Shared],
) -> Transformation:
    """AdamW in the eigenbases of Shampoo's preconditioners (Vyas et al., 2024). Follows pytorch_optimizer.SOAP.

    The first step only finds the bases. It departs in how it takes other shapes: a kernel is one matrix, without a basis
    for each axis, and a vector has none. The momentum is kept in the bases, which saves two products a step.
    """

def sophia(
    learning_rate: _Hyper, b1: _Hyper = 0.965, b2: _Hyper = 0.99, eps: _Hyper = 1e-08, weight_decay: _Hyper = 0.0001,
    weight_decay_mask: Any = None, gamma: _Hyper = 0.01, clip_threshold: _Hyper = 1.0, update_interval: _Hyper = 10,
    hessian_diagonal_fn: Any = ..., mu_dtype: Any = None, verbose: Any = False,
    print_win_rate_every_n_steps: _Hyper = 0, **shared: Unpack[_Shared],
) -> Transformation:
    """optax's sophia, compiled. It also takes optgen's step options and runtime settings, by keyword."""

def sparse_adam(
    learning_rate: _Hyper = 0.001, *, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999),
    eps: _Hyper = 1e-08, **shared: Unpack[_Shared],
) -> Transformation:
    """Adam on the rows that have a gradient (Kingma and Ba, 2015). Follows torch.optim.SparseAdam."""

def splus(
    learning_rate: _Hyper = 0.1, *, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999),
    ema_rate: _Hyper = 0.999, nonstandard_constant: _Hyper = 0.001, weight_decay: _Hyper = 0.01, mask: Any = None,
    inverse_steps: int = ..., max_dim: int = ..., weight_decouple: bool = ..., fixed_decay: bool = ...,
    adamw_names: Sequence[str] = ..., use_adamw: Literal[None, True, False] = ...,
    stacked: Literal[None, True, False] = ..., stacked_names: Sequence[str] = ..., output_axis: Literal[0, -1] = ...,
    **shared: Unpack[_Shared],
) -> Transformation:
    """The sign of the momentum in Shampoo's eigenbases, with an average of the weights to evaluate (Frans et al., 2025).

    Follows pytorch_optimizer.SPlus. `opt.eval()` swaps in the average. It departs in how it takes other shapes: stacks and
    kernels count as matrices, and vectors go to AdamW; with `use_adamw` false they step by their momentum's sign, as
    upstream.
    """

def stable_adamw(
    learning_rate: _Hyper = 0.001, *, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.99),
    weight_decay: _Hyper = 0.01, eps: _Hyper = 1e-08, mask: Any = None, **shared: Unpack[_Shared],
) -> Transformation:
    """AdamW that lowers a tensor's rate when its second moment is out of date (Wortsman et al., 2023).

    Follows pytorch_optimizer.StableAdamW.
    """

def stable_spam(
    learning_rate: _Hyper = 0.001, *, betas: Sequence[_Hyper] | Callable[[Any], Any] = (0.9, 0.999),
    eps: _Hyper = 1e-08, weight_decay: _Hyper = 0, gamma1: _Hyper = 0.7, gamma2: _Hyper = 0.9, theta: _Hyper = 0.999,
    t_max: _Hyper | Sequence[Any] = None, eta_min: _Hyper = 0.5, update_proj_gap: _Hyper = 1000, mask: Any = None,
    **shared: Unpack[_Shared],
) -> Transformation:
    """AdamW that clips spikes, steadies the gradient's norm and resets its moments (Huang et al., 2025).

    Follows pytorch_optimizer.StableSPAM, where a `gamma1` of -1 is what `none` is here.
    """

def tpu_adadelta(
    learning_rate: _Hyper = 0.001, *, rho: _Hyper = 0.95, epsilon: _Hyper = 1e-07, initial_accumulator: _Hyper = 0,
    initial_update: _Hyper = 0, **shared: Unpack[_Shared],
) -> Transformation:
    """Adadelta for embedding tables (Zeiler, 2012). Follows TensorFlow's AdadeltaParameters for TPU embeddings."""

def tpu_adagrad(
    learning_rate: _Hyper = 0.001, *, initial_accumulator: _Hyper = 0.1, **shared: Unpack[_Shared],
) -> Transformation:
    """Adagrad for embedding tables, with no epsilon (Duchi et al., 2011).

    Follows TensorFlow's AdagradParameters for TPU embeddings.
    """

def tpu_adagrad_momentum(
    learning_rate: _Hyper = 0.001, *, momentum: _Hyper = 0, exponent: _Hyper = 2, beta2: _Hyper = 1,
    epsilon: _Hyper = 1e-10, use_nesterov: bool = ..., **shared: Unpack[_Shared],
) -> Transformation:
    """Adagrad for embedding tables, with momentum on the scaled gradient (Agarwal et al., 2020).

    Follows TensorFlow's AdagradMomentumParameters for TPU embeddings, as jax-tpu-embedding computes it.
    """

def tpu_adam(
    learning_rate: _Hyper = 0.001, *, beta1: _Hyper = 0.9, beta2: _Hyper = 0.999, epsilon: _Hyper = 1e-07,
    initial_m: _Hyper = 0, initial_v: _Hyper = 0, use_non_lazy_adam: bool = ..., use_sum_inside_sqrt: bool = ...,
    **shared: Unpack[_Shared],
) -> Transformation:
    """Adam for embedding tables, with no bias correction (Kingma and Ba, 2015).

    Follows TensorFlow's AdamParameters for TPU embeddings. For ordinary Adam, schedule the rate of update t as
    lr * sqrt(1 - beta2 ** t) / (1 - beta1 ** t).
    """

def tpu_centered_rmsprop(
    learning_rate: _Hyper = 0.001, *, rho: _Hyper = 0.9, momentum: _Hyper = 0, epsilon: _Hyper = 1e-10,
    initial_ms: _Hyper = 1, initial_mom: _Hyper = 0, initial_mg: _Hyper = 0, **shared: Unpack[_Shared],
) -> Transformation:
    """RMSProp for embedding tables that divides by the standard deviation (Graves, 2013).

    Follows TensorFlow's CenteredRmsPropParameters for TPU embeddings.
    """

def tpu_ftrl(
    learning_rate: _Hyper = 0.001, *, l1: _Hyper = 0, l2: _Hyper = 0, lr_power: _Hyper = -0.5,
    initial_accum: _Hyper = 0.1, initial_linear: _Hyper = 0, beta: _Hyper = 0, multiply_linear_by_lr: bool = ...,
    **shared: Unpack[_Shared],
) -> Transformation:
    """Follow the regularized leader, which leaves many weights at exactly zero (McMahan et al., 2013).

    Follows TensorFlow's FtrlParameters for TPU embeddings, except that a step which would divide by a rate of 0
    changes nothing.
    """

def tpu_lion(
    learning_rate: _Hyper = 0.0001, *, beta1: _Hyper = 0.9, beta2: _Hyper = 0.99, use_non_lazy_lion: bool = ...,
    **shared: Unpack[_Shared],
) -> Transformation:
    """Lion for embedding tables, which steps by the sign of its momentum (Chen et al., 2023).

    Follows TensorFlow's LionParameters for TPU embeddings.
    """

def tpu_mdl_adagrad_light(
    learning_rate: _Hyper = 0.1, *, l2: _Hyper = 0, lr_power: _Hyper = -0.5, min_servable_mdl_benefit: _Hyper = 0,
    mdl_mix_in_margin: _Hyper = 0, mdl_benefit_rampup_coeff: _Hyper = 1, mdl_min_weight: _Hyper = 0,
    benefit_revisit_scale: _Hyper = 0, max_event_benefit: _Hyper = 0, max_total_benefit: _Hyper = 0,
    mdl_hard_limit: _Hyper = 0, initial_accumulator: _Hyper = 0.1, initial_weight: _Hyper = 0,
    initial_benefit: _Hyper = 0, hard_limit_min_benefit: bool = ..., mdl_regularize: bool = ...,
    **shared: Unpack[_Shared],
) -> Transformation:
    """Adagrad that serves a weight only once it has paid for itself in loss, after the paper (Shamir, 2015).

    The fields are those of TensorFlow's MdlAdagradLightParameters, whose update is not public, so this may not match
    a TPU. It is the paper's Algorithm 1 with the linear form of the benefit, and with the ordinary gradient where
    the paper has one taken at each weight's unserved value. Fields that the paper gives no meaning are refused.
    `param` is rebuilt from the state, so its first value and `weight_decay_factor` have no lasting effect.
    """

def tpu_momentum(
    learning_rate: _Hyper = 0.001, *, momentum: _Hyper = 0.9, initial_accum: _Hyper = 0, use_nesterov: bool = ...,
    **shared: Unpack[_Shared],
) -> Transformation:
    """Momentum for embedding tables (Polyak, 1964). Follows TensorFlow's MomentumParameters for TPU embeddings."""

def tpu_proximal_adagrad(
    learning_rate: _Hyper = 0.001, *, l1: _Hyper = 0, l2: _Hyper = 0, initial_accumulator: _Hyper = 0.1,
    **shared: Unpack[_Shared],
) -> Transformation:
    """Adagrad for embedding tables, with proximal L1 and L2 penalties (Duchi and Singer, 2009).

    Follows TensorFlow's ProximalAdagradParameters for TPU embeddings.
    """

def tpu_rmsprop(
    learning_rate: _Hyper = 0.001, *, rho: _Hyper = 0.9, momentum: _Hyper = 0, epsilon: _Hyper = 1e-10,
    initial_ms: _Hyper = 1, initial_mom: _Hyper = 0, **shared: Unpack[_Shared],
) -> Transformation:
    """RMSProp for embedding tables (Tieleman and Hinton, 2012).

    Follows TensorFlow's RmsPropParameters for TPU embeddings.
    """

def tpu_sgd(
    learning_rate: _Hyper = 0.01, **shared: Unpack[_Shared],
) -> Transformation:
    """Gradient descent for embedding tables (Robbins and Monro, 1951).

    Follows TensorFlow's StochasticGradientDescentParameters for TPU embeddings.
    """

def yogi(
    learning_rate: _Hyper, b1: _Hyper = 0.9, b2: _Hyper = 0.999, eps: _Hyper = 0.001, **shared: Unpack[_Shared],
) -> Transformation:
    """optax's yogi, compiled. It also takes optgen's step options and runtime settings, by keyword."""
