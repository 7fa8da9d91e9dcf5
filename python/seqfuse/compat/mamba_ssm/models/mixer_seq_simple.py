"""The Mamba language model, with the parameter names of mamba_ssm's checkpoints."""

import dataclasses
import functools
import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from seqfuse.compat._options import not_built
from seqfuse.nn._checks import expect_size
from seqfuse.nn.norm import Device

from ..modules.block import Block, add_and_norm
from ..modules.mamba2 import Mamba2
from ..modules.mamba_simple import Mamba
from ..modules.mha import MHA
from ..modules.mlp import GatedMLP
from ..ops.triton.layer_norm import RMSNorm
from ..utils import hf
from ..utils.generation import GenerationMixin
from .config_mamba import MambaConfig

_MIXERS: dict[str, Any] = {"Mamba1": Mamba, "Mamba2": Mamba2}


def create_block(
    d_model: int,
    d_intermediate: int,
    ssm_cfg: Mapping[str, Any] | None = None,
    attn_layer_idx: Sequence[int] | None = None,
    attn_cfg: Mapping[str, Any] | None = None,
    norm_epsilon: float = 1e-5,
    rms_norm: bool = False,
    residual_in_fp32: bool = False,
    fused_add_norm: bool = False,
    layer_idx: int | None = None,
    device: Device = None,
    dtype: torch.dtype | None = None,
) -> Block:
    place: dict[str, Any] = {"device": device, "dtype": dtype}
    if layer_idx in (attn_layer_idx or ()):
        layer, options = MHA, dict(attn_cfg or {})
    else:
        options = dict(ssm_cfg or {})
        if (kind := options.pop("layer", "Mamba1")) not in _MIXERS:
            raise not_built('ssm_cfg["layer"]', kind, '"Mamba1" or "Mamba2"')
        layer = _MIXERS[kind]
    mixer = functools.partial(layer, layer_idx=layer_idx, **options, **place)
    mlp = functools.partial(GatedMLP, hidden_features=d_intermediate, **place) if d_intermediate else nn.Identity
    block = Block(d_model, mixer, mlp, _norm(rms_norm, norm_epsilon, place), fused_add_norm, residual_in_fp32)
    vars(block)["layer_idx"] = layer_idx
    return block


def _norm(rms_norm: bool, eps: float, place: dict[str, Any]) -> Callable[[int], nn.Module]:
    return functools.partial(RMSNorm if rms_norm else nn.LayerNorm, eps=eps, **place)


@torch.no_grad()
def _init_weights(
    module: nn.Module,
    n_layer: int,
    initializer_range: float = 0.02,
    rescale_prenorm_residual: bool = True,
    n_residuals_per_layer: int = 1,
) -> None:
    """For Module.apply. What writes to the residual stream starts smaller the more such writers there are."""
    if isinstance(module, nn.Embedding):
        module.weight.normal_(std=initializer_range)
    if isinstance(module, nn.Linear) and module.bias is not None and not getattr(module.bias, "_no_reinit", False):
        module.bias.zero_()
    for name in ("out_proj", "fc2") if rescale_prenorm_residual else ():
        if isinstance(writer := getattr(module, name, None), nn.Linear):
            bound = (writer.in_features * n_residuals_per_layer * n_layer) ** -0.5
            writer.weight.uniform_(-bound, bound)


class MixerModel(nn.Module):
    """The embedding, the blocks and the last norm."""

    def __init__(
        self,
        d_model: int,
        n_layer: int,
        d_intermediate: int,
        vocab_size: int,
        ssm_cfg: Mapping[str, Any] | None = None,
        attn_layer_idx: Sequence[int] | None = None,
        attn_cfg: Mapping[str, Any] | None = None,
        norm_epsilon: float = 1e-5,
        rms_norm: bool = False,
        initializer_cfg: Mapping[str, Any] | None = None,
        fused_add_norm: bool = False,
        residual_in_fp32: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.fused_add_norm, self.residual_in_fp32 = fused_add_norm, residual_in_fp32
        self.embedding = nn.Embedding(vocab_size, d_model, device=device, dtype=dtype)
        shared = ssm_cfg, attn_layer_idx, attn_cfg, norm_epsilon, rms_norm, residual_in_fp32, fused_add_norm
        self.layers = nn.ModuleList(
            create_block(d_model, d_intermediate, *shared, layer_idx=index, device=device, dtype=dtype)
            for index in range(expect_size("n_layer", n_layer))
        )
        self.norm_f = _norm(rms_norm, norm_epsilon, {"device": device, "dtype": dtype})(d_model)
        options = {"n_residuals_per_layer": 2 if d_intermediate else 1, **(initializer_cfg or {})}
        self.apply(functools.partial(_init_weights, n_layer=n_layer, **options))

    def forward(self, input_ids: Tensor, inference_params: Any = None, **mixer_kwargs: Any) -> Tensor:
        hidden_states, residual = self.embedding(input_ids), None
        for layer in self.layers:
            hidden_states, residual = layer(hidden_states, residual, inference_params=inference_params, **mixer_kwargs)
        return add_and_norm(self.norm_f, hidden_states, residual, self.fused_add_norm, self.residual_in_fp32)[0]

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **kwargs: Any
    ) -> dict[int, Any]:
        layers: list[Any] = list(self.layers)
        return dict(
            enumerate(each.allocate_inference_cache(batch_size, max_seqlen, dtype, **kwargs) for each in layers)
        )


class CausalLMOutput(NamedTuple):
    logits: Tensor


class MambaLMHeadModel(nn.Module, GenerationMixin):
    """The backbone and a head, over a vocabulary padded to a multiple of config.pad_vocab_size_multiple."""

    def __init__(
        self,
        config: MambaConfig,
        initializer_cfg: Mapping[str, Any] | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.config = config
        multiple = expect_size("pad_vocab_size_multiple", config.pad_vocab_size_multiple)
        vocab_size = math.ceil(config.vocab_size / multiple) * multiple
        self.backbone = MixerModel(
            config.d_model,
            config.n_layer,
            config.d_intermediate,
            vocab_size,
            ssm_cfg=config.ssm_cfg,
            attn_layer_idx=config.attn_layer_idx,
            attn_cfg=config.attn_cfg,
            rms_norm=config.rms_norm,
            initializer_cfg=initializer_cfg,
            fused_add_norm=config.fused_add_norm,
            residual_in_fp32=config.residual_in_fp32,
            device=device,
            dtype=dtype,
        )
        self.lm_head = nn.Linear(config.d_model, vocab_size, False, device, dtype)
        self.tie_weights()

    def tie_weights(self) -> None:
        if self.config.tie_embeddings:
            self.lm_head.weight = self.backbone.embedding.weight

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor | None = None,
        inference_params: Any = None,
        num_last_tokens: int = 0,
        **mixer_kwargs: Any,
    ) -> CausalLMOutput:
        """The logits of every token, or of the last few. No layer reads position_ids."""
        hidden_states = self.backbone(input_ids, inference_params=inference_params, **mixer_kwargs)
        return CausalLMOutput(self.lm_head(hidden_states[:, -max(num_last_tokens, 0) :]))

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **kwargs: Any
    ) -> dict[int, Any]:
        return self.backbone.allocate_inference_cache(batch_size, max_seqlen, dtype, **kwargs)

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name: str | os.PathLike[str],
        device: Device = None,
        dtype: torch.dtype | None = None,
        **kwargs: Any,
    ) -> "MambaLMHeadModel":
        """From a folder or a Hub repository that holds config.json and pytorch_model.bin."""
        settings = hf.load_config_hf(pretrained_model_name)
        if unknown := sorted(settings.keys() - {field.name for field in dataclasses.fields(MambaConfig)}):
            raise ValueError(
                f"pretrained_model_name: got a config with {', '.join(unknown[:3])}, expected only MambaConfig's "
                "fields; a checkpoint in transformers' format loads through transformers"
            )
        model = cls(MambaConfig(**settings), device=device, dtype=dtype, **kwargs)
        model.load_state_dict(hf.load_state_dict_hf(pretrained_model_name))  # A_log and D stay exact in float32
        return model

    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> None:
        folder = Path(save_directory)
        folder.mkdir(parents=True, exist_ok=True)
        torch.save(self.state_dict(), folder / hf.WEIGHTS_NAME)
        (folder / hf.CONFIG_NAME).write_text(json.dumps(dataclasses.asdict(self.config), indent=4) + "\n")
