"""What an operator or a kernel does, going by its name. Letter case never matters."""

import enum
import functools
import re
from typing import NamedTuple


class Action(enum.Enum):
    """The values are letters, so that a run of steps can be searched as a string."""

    MATMUL = "M"
    SOFTMAX = "S"
    EXP = "e"
    MUL = "*"
    ADD = "+"
    SUB = "-"
    FMA = "f"
    SUM = "s"
    CUMSUM = "c"
    MASK = "k"
    SOLVE = "T"
    CHOOSE = "?"  # top-k or sampling: what follows a softmax that is not attention's
    ACTIVATION = "a"
    COPY = "="
    PICK = "p"  # a view of part of a tensor
    OTHER = "o"
    LAYER = "|"  # a projection, a norm or the like: no site reaches across one
    FUSED = "F"
    SDPA_MATH = "m"

    # These are not steps.
    VIEW = "v"  # costs nothing
    SCOPE = "("  # its contents are the steps
    SDPA = "A"  # becomes the back end that it encloses
    NODE = "n"  # a node of autograd's backward pass
    COMPILED = "g"  # a graph of torch.compile
    COMPILING = "x"  # its contents ran on fake tensors
    MARK = "!"  # seqfuse's own record of a call
    PLACE = "@"  # says which line of Python makes the next call
    FRAME = "P"  # a Python function, in a profile with stacks


class Role(NamedTuple):
    action: Action
    op: str = ""  # of a fused kernel: what it computes
    provider: str = ""
    backward: bool = False
    wrapper: bool = False  # an autograd function or custom operator: the kernels inside it say more, if it has any

    def __str__(self) -> str:
        return " ".join(filter(None, (self.provider, self.op, "backward" * self.backward))) or self.action.name.lower()


MARK_PREFIX = "seqfuse.call "
PLACE_PREFIX = "seqfuse.place "

_BACKWARD = re.compile(r"backward|bwd|bprop|cutlassb_|grad(?!_)|_gradients")

# Fused kernels and operators: a pattern, the operation, who provides it. The first match counts.
_FUSED_KERNELS = (
    (r"^sf_attention", "attention", "seqfuse"),
    (r"^sf_selective_", "selective_scan", "seqfuse"),
    (r"^sf_(\w+_)?ssd_", "ssd", "seqfuse"),
    (r"^sf_(\w+_)?delta_", "delta_rule", "seqfuse"),
    (r"^sf_plain_scan", "matrix_scan", "seqfuse"),  # the delta rule or SSD, which share these kernels
    (r"^triton_(tem_\w*)?flex_(attention|decoding)", "attention", "torch"),
    (r"pytorch_flash::|fmha_cutlass[fb]_", "attention", "torch"),
    (r"^cudnn\w*(sdpa|flash_[fb]prop)", "attention", "cudnn"),
    (r"flash_(fwd|bwd)_|flashattn(fwd|bwd)|flash_attncute", "attention", "flash-attn"),
    (r"flashinfer.*(prefill|decode|attention)", "attention", "flashinfer"),
    (r"paged_attention|unified_attention", "attention", "vllm"),
    (r"fmha|^_?attn_(fwd|bwd)|flash_?mla|qk_int_sv_", "attention", "other"),
    (r"selective_scan_(fwd|bwd|update)_kernel", "selective_scan", "mamba-ssm"),
    (r"^_(chunk_(cumsum|state|scan)|state_passing|bmm_chunk)_\w*(fwd|bwd)", "ssd", "mamba-ssm"),
    (
        r"delta_rule\w*_kernel|^chunk_(scaled_dot_kkt|[fb]wd_kernel|kda)|^recompute_w_u|^solve_tril_",
        "delta_rule",
        "fla",
    ),
    (r"^merge_16x16_to|^prepare_wy_repr", "delta_rule", "fla"),
    (r"flashattention|fusedinferattention|pagedattention|selfattention|ringmla|^mlakernel", "attention", "ascend"),
    (r"gateddeltarule", "delta_rule", "ascend"),
)
_FUSED_OPERATORS = (
    (r"^aten::_\w*cudnn_attention", "attention", "cudnn"),
    (r"^aten::_\w*(flash|efficient|fused)_attention", "attention", "torch"),
    (r"^npu::\w*attention", "attention", "ascend"),
    (r"^npu::\w*delta_rule", "delta_rule", "ascend"),
)
_FUSED_WRAPPERS = (
    (r"^seqfuse(::)?\w*attention", "attention", "seqfuse"),
    (r"^seqfuse(::)?(mamba_?2|ssd)", "ssd", "seqfuse"),
    (r"^seqfuse(::)?(selective|mamba)", "selective_scan", "seqfuse"),
    (r"^seqfuse(::)?\w*delta", "delta_rule", "seqfuse"),
    (r"^flashattn\w*func|^flash_attn(_3)?::", "attention", "flash-attn"),
    (r"^xformers\w*::\w*(attention|flash)", "attention", "xformers"),
    (r"^(selectivescanfn|mambainnerfn)", "selective_scan", "mamba-ssm"),
    (r"^mamba\w*scancombinedfn", "ssd", "mamba-ssm"),
    (r"^chunk\w*deltarulefunction", "delta_rule", "fla"),
)

_SCOPES = (
    (r"^autograd::engine::evaluate_function", Action.NODE),
    (r"\(dynamo_timed\)$|^entire_(frame|backward)_compile", Action.COMPILING),
    (r"^torch-compiled region|^compiledfunction$", Action.COMPILED),
    (r"^aten::scaled_dot_product_attention$", Action.SDPA),
    (r"^aten::_scaled_dot_product_attention_math", Action.SDPA_MATH),
    (r"^aten::_(native_multi_head_attention|transformer_encoder_layer_fwd)$", Action.SCOPE),
    (r"\.py\(\d+\): ", Action.FRAME),
)

# aten's operators, less any underscores around the name.
_OPERATORS = {
    Action.MATMUL: "matmul bmm baddbmm einsum",
    Action.SOFTMAX: "softmax safe_softmax masked_softmax",
    Action.EXP: "exp exp2",
    Action.MUL: "mul multiply",
    Action.ADD: "add",
    Action.SUB: "sub",
    Action.FMA: "addcmul",
    Action.SUM: "sum",
    Action.CUMSUM: "cumsum",
    Action.MASK: "masked_fill",
    Action.SOLVE: "linalg_solve_triangular triangular_solve",
    Action.CHOOSE: "topk sort argsort multinomial argmax",
    Action.ACTIVATION: "tanh sigmoid relu gelu mean",
    Action.COPY: "clone contiguous repeat repeat_interleave",
    Action.PICK: "select slice narrow unbind",
    Action.LAYER: """linear addmm mm addmm_activation conv1d conv2d conv3d convolution embedding layer_norm rms_norm
        native_layer_norm fused_rms_norm group_norm batch_norm randn rand randn_like randint normal uniform""",
    Action.VIEW: """view view_as unsafe_view reshape reshape_alias flatten unflatten transpose permute t mt movedim
        swapaxes expand expand_as squeeze unsqueeze as_strided alias detach lift_fresh split split_with_sizes chunk to
        type_as empty empty_like empty_strided new_empty size stride result_type resolve_conj resolve_neg""",
}
_ACTION_OF = {name: action for action, names in _OPERATORS.items() for name in names.split()}

# Kernels of PyTorch, cuBLAS and inductor, and the Ascend profiler's operator types. The first match counts.
_KERNELS = (
    (r"^sf_|layer_?norm|rms_?norm|fprop|^conv|conv_depthwise|conv1d", Action.LAYER),
    (r"log_?softmax|softmax_?(\w*_)?(backward|grad)|softmax_warp_forward<[^>]*true, \w+>", Action.OTHER),
    (r"topk|sort|multinomial|argmax|exponential", Action.CHOOSE),
    (r"softmax", Action.SOFTMAX),
    (r"gemm|gemv|nvjet|matmul|^cijk_|^triton_tem_", Action.MATMUL),
    (r"^triton_", Action.OTHER),
    (r"trsm|triangular", Action.SOLVE),
    (r"cumsum|tensor_kernel_scan|devicescan", Action.CUMSUM),
    (r"masked_?fill", Action.MASK),
    (r"exp_kernel|^exp$", Action.EXP),
    (r"addcmul", Action.FMA),
    (r"mulfunctor|^muls?$", Action.MUL),
    (r"functor\w*_add|^adds?$", Action.ADD),
    (r"^sub$", Action.SUB),
    (r"sum_functor|^reducesum", Action.SUM),
    (r"tanh|sigmoid|gelu|^relu", Action.ACTIVATION),
    (r"^(transpose|transdata|contiguous|asstrided|tile|broadcastto)d?$", Action.COPY),
    (r"copy_kernel|^cast$|slice|^tensormove|^viewcopy", Action.PICK),
    (r"^memset|^memcpy", Action.VIEW),
)


@functools.lru_cache(maxsize=4096)
def role_of(name: str, on_device: bool) -> Role:
    name = name.strip().lower()
    if on_device or name.startswith("triton_"):
        return _kernel_role(name)
    if name.startswith((MARK_PREFIX, PLACE_PREFIX)):
        return Role(Action.MARK if name.startswith(MARK_PREFIX) else Action.PLACE)
    if found := _first(_SCOPES, name) or _fused(_FUSED_OPERATORS, name, False) or _fused(_FUSED_WRAPPERS, name, True):
        return found
    library, _, operator = name.partition("::")
    if library == "aten":
        return Role(_ACTION_OF.get(operator.strip("_"), Action.OTHER))
    if library == "npu":
        return Role(Action.SOFTMAX if operator.endswith("softmax") else Action.OTHER)
    return Role(Action.SCOPE)


def _kernel_role(name: str) -> Role:
    if name.startswith("aclnn"):  # the call, the kernel and its type: aclnnMatmul_TransposeAiCore_Transpose
        name = name.rpartition("_")[2].removeprefix("aclnn")
    # Inductor names a kernel after all that it came from, so a copy beside attention has attention in its name.
    generated = re.match(r"triton_(poi|per|red)_", name)
    return (not generated and _fused(_FUSED_KERNELS, name, False)) or _first(_KERNELS, name) or Role(Action.OTHER)


def _first(table: tuple[tuple[str, Action], ...], name: str) -> Role | None:
    return next((Role(action) for pattern, action in table if re.search(pattern, name)), None)


def _fused(table: tuple[tuple[str, str, str], ...], name: str, wrapper: bool) -> Role | None:
    for pattern, op, provider in table:
        if re.search(pattern, name):
            return Role(Action.FUSED, op, provider, _BACKWARD.search(name) is not None, wrapper)
    return None
