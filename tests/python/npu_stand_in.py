"""A stand-in for torch_npu's fused operators, on CPU tensors. It computes in float64, and refuses whatever the vendor's
documents rule out. Where they promise nothing, as for a query that sees no key, it gives NaN."""

import itertools

import torch

UNBOUNDED = 2**31 - 1


def _rule(holds, words):
    if not holds:
        raise RuntimeError(f"torch_npu: {words}")


def _hidden(queries, keys, atten_mask, sparse_mode, before, after):
    if atten_mask is None:  # sparse_mode is then ignored
        return torch.zeros(queries, keys, dtype=torch.bool)
    _rule(atten_mask.dtype == torch.bool, "atten_mask must be bool")
    if sparse_mode == 1:
        return atten_mask
    _rule(sparse_mode in (2, 3, 4), "the stand-in has modes 1 to 4")
    _rule(atten_mask.shape == (2048, 2048), "modes 2 to 4 take the compressed mask")
    _rule(torch.equal(atten_mask[::23], torch.arange(0, 2048, 23)[:, None] < torch.arange(2048)), "true must hide")
    ahead = torch.arange(keys) - torch.arange(queries)[:, None] - (0 if sparse_mode == 2 else keys - queries)
    _rule(max(before, after) <= UNBOUNDED, "pre_tockens and next_tockens are 32 bits wide")
    return (ahead > after) | (ahead < -before) if sparse_mode == 4 else ahead > 0


def _sequences(
    q, k, v, head_num, input_layout, atten_mask=None, keep_prob=1.0, pre_tockens=UNBOUNDED, next_tockens=UNBOUNDED,
    actual_seq_qlen=None, actual_seq_kvlen=None, sparse_mode=0,
):  # fmt: skip
    """Yields (the rows of q, those of k, what is hidden) for each sequence of a pack, or for a whole batch."""
    _rule(input_layout in ("BSND", "TND"), "the stand-in has the layouts BSND and TND")
    _rule(q.ndim == k.ndim == v.ndim == len(input_layout), "the rank must be the layout's")
    _rule(q.dtype == k.dtype == v.dtype != torch.float64, "q, k and v share float16, bfloat16 or float32")
    _rule(k.shape == v.shape and q.shape[-1] == k.shape[-1] <= 768, "head sizes are equal, and at most 768")
    _rule(head_num == q.shape[-2] and head_num % k.shape[-2] == 0, "head_num is q's, and a multiple of k's")
    _rule(q.numel() and k.numel(), "no tensor may be empty")
    _rule(keep_prob == 1, "the stand-in has no dropout")
    band = atten_mask, sparse_mode, pre_tockens, next_tockens
    if input_layout == "BSND":
        _rule(actual_seq_qlen is actual_seq_kvlen is None, "lengths need TND")
        if sparse_mode == 1:
            allowed = (), (1, 1), (len(q), 1), (len(q), head_num)
            _rule(atten_mask.shape in [(*each, q.shape[1], k.shape[1]) for each in allowed], "a mask is SS or BNSS")
        yield slice(None), slice(None), _hidden(q.shape[1], k.shape[1], *band)
        return
    for ends, tensor in (actual_seq_qlen, q), (actual_seq_kvlen, k):
        _rule(type(ends) is list and all(type(end) is int for end in ends), "lengths are lists on the host")
        _rule(len(ends) == len(actual_seq_qlen) <= 1024, "there are at most 1024 sequences")
        _rule(all(a < b for a, b in itertools.pairwise([0, *ends])), "lengths are cumulative, without the first 0")
        _rule(ends[-1] == len(tensor), "the lengths must cover the tokens")
    for (a, b), (c, d) in zip(*(itertools.pairwise([0, *x]) for x in (actual_seq_qlen, actual_seq_kvlen)), strict=True):
        yield (None, slice(a, b)), (None, slice(c, d)), _hidden(b - a, d - c, *band)


def _by_head(tensor, heads):
    return tensor.double().transpose(1, 2).repeat_interleave(heads // tensor.shape[2], 1)


def _scores(q, k, hidden, scale):
    return (_by_head(q, q.shape[2]) @ _by_head(k, q.shape[2]).mT * scale).masked_fill(hidden, -torch.inf)


def npu_fusion_attention(q, k, v, head_num, input_layout, *, scale=1.0, **options):
    out, statistics = torch.empty_like(q), ([], [])
    for queries, keys, hidden in _sequences(q, k, v, head_num, input_layout, **options):
        scores = _scores(q[queries], k[keys], hidden, scale)
        out[queries] = (scores.softmax(3) @ _by_head(v[keys], head_num)).transpose(1, 2)
        statistics[0].append(scores.amax(3).flatten())
        statistics[1].append((scores - scores.amax(3, keepdim=True)).exp().sum(3).flatten())
    shape = _statistic_shape(q)
    maximum, total = (torch.cat(each).float()[:, None].repeat(1, 8).view(shape) for each in statistics)
    return out, maximum, total, q.new_empty(0), 0, 0, 0


def _statistic_shape(q):
    """Under TND the memory holds one sequence's (heads, queries, 8) after another."""
    return (*q.shape[:2], 8) if q.ndim == 3 else (len(q), q.shape[2], q.shape[1], 8)


def npu_fusion_attention_grad(
    q, k, v, dy, head_num, input_layout, *, softmax_max, softmax_sum, attention_in, scale_value=1.0, **options
):
    for each in softmax_max, softmax_sum:
        _rule(each.dtype == torch.float32 and each.shape == _statistic_shape(q), "statistics are as the forward's")
    _rule(dy.shape == attention_in.shape == q.shape and dy.dtype == attention_in.dtype == q.dtype, "dy is like q")
    (dq, dk, dv), done = map(torch.empty_like, (q, k, v)), 0
    for queries, keys, hidden in _sequences(q, k, v, head_num, input_layout, **options):
        scores = _scores(q[queries], k[keys], hidden, scale_value)
        rows = slice(done, done := done + scores[..., 0].numel())
        maximum, total = (x.view(-1, 8)[rows, 7].view(*scores.shape[:3], 1) for x in (softmax_max, softmax_sum))
        weights = (scores - maximum).exp() / total
        dout, out, query = (_by_head(each[queries], head_num) for each in (dy, attention_in, q))
        mean = (dout * out).sum(3, keepdim=True)
        dscores = weights * (dout @ _by_head(v[keys], head_num).mT - mean) * scale_value
        dq[queries] = (dscores @ _by_head(k[keys], head_num)).transpose(1, 2)
        for target, by_head in (dk, dscores.mT @ query), (dv, weights.mT @ dout):
            target[keys] = by_head.unflatten(1, (k.shape[-2], -1)).sum(2).transpose(1, 2)
    return dq, dk, dv, q.new_empty(0)


def _delta_rule_lengths(q, k, v, beta, g, state, lengths):
    _rule(all(each.dtype == torch.bfloat16 for each in (q, k, v, beta, state)), "q, k, v, beta and state are bfloat16")
    _rule(not any(each.requires_grad and torch.is_grad_enabled() for each in (q, k, v)), "inference only")
    _rule(q.ndim == v.ndim == 3 and q.shape == k.shape and len(q) == len(v), "q, k and v are [T, N, D]")
    _rule(max(q.shape[2], v.shape[2]) <= 128 and v.shape[1] <= 64, "D is at most 128, and N at most 64")
    _rule(g.dtype == torch.float32 and g.shape == beta.shape == v.shape[:2], "g is float32, and [T, Nv] like beta")
    _rule(state.shape[1:] == (*v.shape[1:], k.shape[2]) and state.is_contiguous(), "state is [B, Nv, Dv, Dk]")
    _rule(max(each.float().norm(dim=2).max() for each in (q, k)) < 1.01, "q and k must be normalised")
    _rule(lengths.dtype == torch.int32 and lengths.sum() == len(q), "lengths are int32, and not cumulative")
    _rule(lengths.min() >= 1, "no sequence is empty")
    return itertools.pairwise([0, *lengths.cumsum(0).tolist()])


def _token(state, t, q, k, v, beta, g, gk=None):
    query, key = (each[t].double().repeat_interleave(v.shape[1] // k.shape[1], 0)[..., None] for each in (q, k))
    state = state * (g[t, :, None, None] + (0 if gk is None else gk[t, :, None])).exp()
    state = state + (beta[t, :, None, None] * (v[t, :, :, None] - state @ key)) @ key.mT
    return (state @ query)[..., 0], state


def npu_chunk_gated_delta_rule(q, k, v, *, beta, initial_state, actual_seq_lengths, scale, g):
    sequences = _delta_rule_lengths(q, k, v, beta, g, initial_state, actual_seq_lengths)
    _rule(g.min() >= -1 and g.max() <= 0, "g must lie in [-1, 0]")
    out, finals = torch.empty_like(v), []
    for (begin, end), state in zip(sequences, initial_state.double(), strict=True):
        for t in range(begin, end):
            row, state = _token(state, t, q, k, v, beta, g)
            out[t] = scale * row
        finals.append(state)
    return out, torch.stack(finals).bfloat16()


def npu_recurrent_gated_delta_rule(
    q, k, v, state, *, beta, scale, actual_seq_lengths, ssm_state_indices, num_accepted_tokens=None, g, gk=None
):
    sequences = _delta_rule_lengths(q, k, v, beta, g, state, actual_seq_lengths)
    _rule(actual_seq_lengths.max() <= 8, "a sequence has 1 to 8 tokens")
    slots = ssm_state_indices.tolist()
    _rule(ssm_state_indices.dtype == torch.int32 and len(set(slots)) == len(q), "each token has an int32 slot")
    _rule(min(slots) >= 0 and max(slots) < len(state), "slots lie within state")
    _rule(gk is None or (gk.dtype == torch.float32 and gk.shape == (*g.shape, k.shape[2])), "gk is [T, Nv, Dk]")
    out = torch.empty_like(v)
    for index, (begin, end) in enumerate(sequences):
        current = state[slots[begin + (0 if num_accepted_tokens is None else num_accepted_tokens[index] - 1)]].double()
        for t in range(begin, end):
            row, current = _token(current, t, q, k, v, beta, g, gk)
            out[t], state[slots[t]] = scale * row, current
    return out
