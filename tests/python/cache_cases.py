"""Decoding steps over caches in which whatever is not in use is NaN, or an index out of range."""

import itertools

import torch

from helpers import assert_same_bits, assert_within_bound, changed, randn, widen
from seqfuse.reference.cache import attention_with_cache as reference

CACHES = ("k_cache", "v_cache")


def step_inputs(device, *, lengths=(5, 0, 37), new=3, slots="", rotary=True, sizes=(32, 32), dtype=torch.bfloat16):
    """attention_with_cache's keywords. `new` is a number of tokens, or one for each packed sequence. `slots` is "rows",
    a page size, or nothing."""
    sequences, packed = len(lengths), not isinstance(new, int)
    counts = torch.tensor(new if packed else [new] * sequences)
    page = slots if isinstance(slots, int) else 1
    capacity = -(-int((torch.tensor(lengths) + counts).max()) // page) * page
    tokens = (1, sum(new) + 1) if packed else (sequences, new)
    inputs = {"cache_lengths": torch.tensor(lengths, dtype=torch.int32), "q": randn(*tokens, 6, sizes[0], dtype=dtype)}
    unused = torch.arange(capacity) >= inputs["cache_lengths"][:, None]
    for name, size in zip("kv", sizes, strict=True):
        inputs[name] = randn(*tokens, 3, size, dtype=dtype)
        inputs[f"{name}_cache"] = randn(sequences, capacity, 3, size, dtype=dtype).masked_fill(
            unused[..., None, None], torch.nan
        )
    if packed:
        inputs["cu_seqlens"] = inputs["cu_seqlens_q"] = torch.tensor([0, *itertools.accumulate(new)], dtype=torch.int32)
    if slots:
        items = sequences if slots == "rows" else sequences * capacity // page
        places = torch.randperm(items + 2)[:items]
        for name in CACHES:
            pieces = inputs[name].view(items, -1, *inputs[name].shape[2:])
            inputs[name] = pieces.new_full((items + 2, *pieces.shape[1:]), torch.nan).index_copy(0, places, pieces)
        if slots == "rows":
            inputs["cache_rows"] = places
        else:
            unneeded = torch.arange(0, capacity, page) >= (inputs["cache_lengths"] + counts)[:, None]
            inputs["page_table"] = places.view(sequences, -1).masked_fill(unneeded, 2**31 - 1).int()
    if rotary:
        angles = 7 * randn(capacity + 9, sizes[0] // 4)
        inputs |= {"cos": angles.cos(), "sin": angles.sin()}
    return {name: each.to(device) for name, each in inputs.items()}


def solved(inputs, function):
    """The function's out, and the caches that it leaves in copies of those given."""
    inputs = changed(inputs, torch.clone, CACHES)
    return {"out": function(**inputs)} | {name: inputs[name] for name in CACHES}


def check_step(inputs, function):
    """Holds function(**inputs) and its caches to those of the reference."""
    actual, plain = solved(inputs, function), solved(inputs, reference)
    exact = solved({name: widen(each) for name, each in inputs.items()}, reference)
    for name, value in actual.items():
        assert torch.equal(value.isnan(), exact[name].isnan()), name
        assert_within_bound(*(each[name].nan_to_num() for each in (actual, exact, plain)), name)
    assert_same_bits(actual["v_cache"], plain["v_cache"])
