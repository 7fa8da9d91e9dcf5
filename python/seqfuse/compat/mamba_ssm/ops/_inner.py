"""mamba_inner_fn and its twin, which selective_scan_interface exports."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from seqfuse.compat._dtypes import widened
from seqfuse.frameworks.torch import FRAMEWORK
from seqfuse.nn._mamba_inner import Options, Selection, Weights, mamba_inner
from seqfuse.reference.mamba import mamba_inner as reference

Inner = Callable[[Tensor, Weights, Selection, Options], Tensor]


def _with_peer_signature(inner: Inner, name: str, doc: str) -> Callable[..., Tensor]:
    def function(
        xz: Tensor,
        conv1d_weight: Tensor,
        conv1d_bias: Tensor | None,
        x_proj_weight: Tensor,
        delta_proj_weight: Tensor,
        out_proj_weight: Tensor,
        out_proj_bias: Tensor | None,
        A: Tensor,
        B: Tensor | None = None,
        C: Tensor | None = None,
        D: Tensor | None = None,
        delta_bias: Tensor | None = None,
        B_proj_bias: Tensor | None = None,
        C_proj_bias: Tensor | None = None,
        delta_softplus: bool = True,
        checkpoint_lvl: int = 1,
        b_rms_weight: Tensor | None = None,
        c_rms_weight: Tensor | None = None,
        dt_rms_weight: Tensor | None = None,
        b_c_dt_rms_eps: float = 1e-6,
    ) -> Tensor:
        given = {
            "xz": xz,
            "conv1d_weight": conv1d_weight,
            "x_proj_weight": x_proj_weight,
            "delta_proj_weight": delta_proj_weight,
            "out_proj_weight": out_proj_weight,
            "out_proj_bias": out_proj_bias,
            "A": A,
            "B": B,
            "C": C,
            "B_proj_bias": B_proj_bias,
            "C_proj_bias": C_proj_bias,
            "checkpoint_lvl": checkpoint_lvl,
            "b_rms_weight": b_rms_weight,
            "c_rms_weight": c_rms_weight,
            "dt_rms_weight": dt_rms_weight,
        }
        _check(given)  # torch.compile cannot trace locals()
        A, D, delta_bias = map(widened, (A, D, delta_bias))
        B, C = (widened(each) if each is not None and each.ndim == 2 else each for each in (B, C))
        conv = conv1d_weight.squeeze(1)
        weights = Weights(conv, conv1d_bias, x_proj_weight, A, D, delta_bias, out_proj_weight, out_proj_bias)
        selection = Selection(
            delta_proj_weight, B, C, B_proj_bias, C_proj_bias, b_rms_weight, c_rms_weight, dt_rms_weight
        )
        return inner(xz, weights, selection, Options(delta_softplus, b_c_dt_rms_eps, recompute=checkpoint_lvl == 1))

    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function


mamba_inner_fn = _with_peer_signature(
    mamba_inner,
    "mamba_inner_fn",
    "Convolution, projections and scan: (batch, 2 * channels, length) to (batch, length, features).",
)
mamba_inner_ref = _with_peer_signature(reference, "mamba_inner_ref", "mamba_inner_fn in plain PyTorch.")


def _check(given: dict[str, Any]) -> None:
    """Refuses the arguments for which a matrix product or a split would otherwise be left to complain."""

    def expect(name: str, **axes: Any) -> Any:
        FRAMEWORK.check(given[name], name)
        shape = tuple(given[name].shape)
        if len(shape) != len(axes) or any(
            size not in (None, got) for size, got in zip(axes.values(), shape, strict=True)
        ):
            form = ", ".join(axis if size is None else f"{axis}={size}" for axis, size in axes.items())
            raise ValueError(f"{name}: got shape {shape}, expected ({form})")
        return shape

    channels, state = expect("A", channels=None, state=None)
    state *= 2 if given["A"].is_complex() else 1
    expect("xz", batch=None, x_and_z=2 * channels, length=None)
    expect("conv1d_weight", channels=channels, inputs=1, width=None)
    _, rank = expect("delta_proj_weight", channels=channels, rank=None)
    expect("x_proj_weight", outputs=rank + state * sum(given[each] is None for each in "BC"), channels=channels)
    features, _ = expect("out_proj_weight", features=None, channels=channels)
    sizes = {"out_proj_bias": features, "dt_rms_weight": channels}
    for coupling in "BC":
        if given[coupling] is not None:
            FRAMEWORK.check(given[coupling], coupling)
        for name in (f"{coupling}_proj_bias", f"{coupling.lower()}_rms_weight"):
            if given[coupling] is not None and given[name] is not None:
                raise ValueError(f"{name}: got a tensor, expected None, since {coupling} is given and not projected")
            sizes[name] = state
    for name, size in sizes.items():
        if given[name] is not None:
            expect(name, size=size)
    if given["checkpoint_lvl"] not in (0, 1):
        raise ValueError(f"checkpoint_lvl: got {given['checkpoint_lvl']!r}, expected 0 or 1")
