"""attn_implementation="seqfuse": each mask that transformers can ask for, and each way of packing and caching."""

import types

import pytest
import torch
from torch.nn import functional

transformers = pytest.importorskip("transformers")

from transformers import masking_utils as masks  # noqa: E402

import seqfuse  # noqa: E402
from model_cases import assert_agree, build, greedy, logits_and_gradients, padded_batch, unsettled  # noqa: E402
from seqfuse.cli.bench_models.switch import without_seqfuse  # noqa: E402

attend = transformers.AttentionInterface()["seqfuse"]
make_mask = transformers.AttentionMaskInterface()["seqfuse"]

PATTERNS = {
    "causal": masks.causal_mask_function,
    "full": masks.bidirectional_mask_function,
    "window": masks.sliding_window_causal_mask_function(4),
    "two_sided": masks.sliding_window_bidirectional_mask_function(3),
    "prefix": masks.or_masks(masks.causal_mask_function, lambda batch, head, query, key: key < 3),
}
# (queries, keys, the first query's position, the first key's)
GEOMETRIES = {
    "prompt": (9, 9, 0, 0),
    "as_long_as_the_window": (4, 4, 0, 0),
    "one_longer": (5, 5, 0, 0),
    "step": (1, 9, 8, 0),
    "continued": (3, 9, 6, 0),
    "sliding_cache": (2, 5, 7, 4),
    "static_prompt": (6, 12, 0, 0),
    "static_step": (1, 12, torch.tensor(7), 0),
    "ahead_of_the_keys": (4, 6, 3, 0),
}
PADDINGS = {  # the hidden positions of each row
    "none": None,
    "unused": [[], []],
    "left": [[], [0, 1]],
    "right": [[-1, -2], []],
    "both": [[0], [-1]],
    "hole": [[2], []],
    "empty_row": [[], slice(None)],
}


def vectors(queries, keys, device):
    return [torch.randn(2, length, 2, 8, device=device).transpose(1, 2) for length in (queries, keys, keys)]


def expected_with(mask, q, k, v):
    out = functional.scaled_dot_product_attention(q.double(), k.double(), v.double(), mask)
    return out.masked_fill(~mask.any(dim=3, keepdim=True), 0).transpose(1, 2).float()


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_every_mask_means_what_sdpa_s_does_even_at_the_padding(device, pattern, geometry):
    queries, keys, q_offset, kv_offset = GEOMETRIES[geometry]
    causal = pattern not in ("full", "two_sided")
    for name, hidden in PADDINGS.items():
        padding = None if hidden is None else torch.ones(2, int(q_offset) + queries, dtype=torch.bool, device=device)
        for row, positions in enumerate(hidden or ()):
            padding[row, positions] = False
        offset = q_offset.to(device) if torch.is_tensor(q_offset) else q_offset
        given = 2, queries, keys, offset, kv_offset, PATTERNS[pattern], padding
        dense = masks.sdpa_mask(*given, allow_is_causal_skip=False, device=device)
        q, k, v = vectors(queries, keys, device)
        for may_skip in (True, False):
            skips = {"allow_is_causal_skip": may_skip and causal, "allow_is_bidirectional_skip": may_skip > causal}
            mask = make_mask(*given, **skips, device=device)
            out, _ = attend(types.SimpleNamespace(is_causal=causal), q, k, v, mask)
            torch.testing.assert_close(out, expected_with(dense, q, k, v), msg=lambda text, name=name: name + text)
            assert mask is None or torch.equal(mask, dense)


@pytest.mark.parametrize("pattern", ["causal", "full", "window"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_common_masks_take_no_memory_and_reach_the_kernels_as_lengths(pattern, side):
    length = 1 << 20
    padding = padded_batch(side, "cpu", length)[1].bool()
    mask = make_mask(3, length, length, mask_function=PATTERNS[pattern], attention_mask=padding)
    assert mask.shape == (3, 1, length, length)
    assert "mask" not in mask.to("cpu").detach().seqfuse_options


def test_a_mask_that_a_model_edits_is_read_as_edited():
    mask, (q, k, v) = make_mask(1, 9, 9, mask_function=PATTERNS["window"]), [each[:1] for each in vectors(9, 9, "cpu")]
    dense = masks.sdpa_mask(1, 9, 9, mask_function=PATTERNS["window"], allow_is_causal_skip=False)
    for each in (mask, dense):
        each[..., 0] = True
    torch.testing.assert_close(attend(None, q, k, v, mask)[0], expected_with(dense, q, k, v))


def test_flash_attention_s_convention(device):
    q, k, v = vectors(3, 9, device)
    padding = torch.arange(9, device=device) >= torch.tensor([[0], [5]], device=device)
    dense = masks.sdpa_mask(2, 3, 9, 6, 0, PATTERNS["window"], padding, device=device)
    out, _ = attend(types.SimpleNamespace(is_causal=False), q, k, v, padding, is_causal=True, sliding_window=4)
    torch.testing.assert_close(out, expected_with(dense, q, k, v))


@pytest.mark.parametrize("stated_by", ["position_ids", "position_ids_with_a_cache", "cu_seq_lens"])
def test_packed_sequences_equal_separate_ones(device, stated_by):
    model, lengths = build("gemma2", device), [[9, 1, 4], [2, 12]]
    tokens = torch.randint(1, 48, (2, 14), device=device)
    positions = torch.stack([torch.cat([torch.arange(each) for each in row]) for row in lengths]).to(device)
    keywords = {"position_ids": positions, "use_cache": stated_by == "position_ids_with_a_cache"}
    if stated_by == "cu_seq_lens":  # rotary positions are relative, so they may run on
        boundaries = torch.tensor([0, 9, 10, 14, 16, 28], dtype=torch.int32, device=device)
        keywords = {"cu_seq_lens_q": boundaries, "cu_seq_lens_k": boundaries}
    packed = logits_and_gradients(model, tokens, None, **keywords)
    separate = torch.nn.utils.rnn.pad_sequence(tokens.flatten().split(lengths[0] + lengths[1]), batch_first=True)
    with without_seqfuse(model, "eager"):
        assert_agree(packed, logits_and_gradients(model, separate, separate != 0))


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_generation_with_a_static_cache(device, family):
    model, batch = build(family, device), padded_batch("left", device, 4 if family == "gpt_oss" else 21)
    text, steps = greedy(model, *batch, cache_implementation="static", disable_compile=True)
    with without_seqfuse(model, "eager"):
        expected_text, expected_steps = greedy(model, *batch)
    assert torch.equal(text, expected_text)
    assert_agree(steps, expected_steps)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_replays_dropout(device, reentrant):
    model, batch = build("gemma2", device, attention_dropout=0.3), padded_batch("right", device)
    without_dropout = logits_and_gradients(model, *batch)
    torch.manual_seed(1)
    expected = logits_and_gradients(model.train(), *batch)
    assert not torch.allclose(expected["logits"], without_dropout["logits"], atol=1e-2)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.manual_seed(1)
    assert_agree(logits_and_gradients(model, *batch), expected)


def test_an_encoder_decoder_with_a_position_bias(device):
    sizes = {"vocab_size": 48, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    models = [
        transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, attn_implementation=name))
        for name in ("seqfuse", "eager")
    ]
    models[1].load_state_dict(unsettled(models[0]).state_dict())
    (tokens, mask), (target, _) = padded_batch("right", device), padded_batch("right", device)
    with seqfuse.record_calls() as calls:
        results = [
            logits_and_gradients(each.to(device).eval(), tokens, mask, decoder_input_ids=target) for each in models
        ]
    assert len(calls) == 6
    assert_agree(*results)


def test_a_custom_additive_mask(device):
    model, (tokens, _) = build("llama", device), padded_batch("right", device)
    mask = torch.randn(3, 1, 21, 21, device=device)
    actual = model(tokens, attention_mask=mask).logits
    with without_seqfuse(model):
        torch.testing.assert_close(actual, model(tokens, attention_mask=mask).logits, rtol=1e-4, atol=1e-4)


def test_a_model_compiles_to_one_graph():
    model, batch = build("gemma2", "cpu"), padded_batch("left", "cpu")
    with torch.no_grad():
        compiled = torch.compile(model, fullgraph=True, backend="eager")(*batch).logits
        torch.testing.assert_close(compiled, model(*batch).logits)


def test_what_cannot_be_served_says_so():
    config = transformers.BloomConfig(vocab_size=8, hidden_size=8, n_layer=1, n_head=1, attn_implementation="seqfuse")
    with pytest.raises(ValueError, match='^attn_implementation: got "seqfuse", expected another for bloom'):
        transformers.BloomModel(config)(torch.zeros(1, 3, dtype=torch.long))
    with pytest.raises(NotImplementedError, match="^indices: got a sparse pattern"):
        attend(None, *vectors(2, 2, "cpu"), None, indices=torch.zeros(1))
    with pytest.warns(UserWarning, match="does not give attention weights"):
        attend(None, *vectors(2, 2, "cpu"), None, output_attentions=True)
