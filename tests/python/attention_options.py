"""Seeded attention calls with any of the options. Whatever a call must not read is NaN, or an index out of range."""

import dataclasses
import functools
import itertools
import random

import torch

import seqfuse
from attention_cases import dtype_name, reference
from helpers import assert_within_bound, run_with_gradients, widen

DIFFERENTIABLE = ("q", "k", "v", "bias", "sinks")
KERNELS_ONLY = ("deterministic", "splits", "batch_invariant")  # the reference has no such arguments
SPARE_ROWS = 2  # after the last sequence of a pack

_SCALARS = ("causal", "scale", "window", "chunk", "top_left", "softcap", "dropout", "layout", *KERNELS_ONLY)
_AXES = {"lse": "batch heads rows", "dbias": "batch heads rows keys", "dsinks": "heads"}


@dataclasses.dataclass(frozen=True, repr=False)
class Case:
    """A call's shape, and its options. Those that are tensors are described, and arguments() makes them."""

    queries: int | tuple[int, ...]  # each sequence's slot. One number is the longest, if the side is packed.
    keys: int | tuple[int, ...]
    head_size: int = 64
    dtype: torch.dtype = torch.bfloat16
    device: str = "cpu"
    sequences: int = 2
    heads: int = 4
    kv_heads: int = 2
    value_size: int | None = None

    causal: bool = False
    scale: float | None = None
    window: int | tuple[int, int] | None = None
    chunk: int = 0
    top_left: bool = False
    softcap: float = 0.0
    dropout: float = 0.0
    layout: str = "bshd"
    deterministic: bool = False
    splits: int = 0
    batch_invariant: bool = False

    slopes: str = ""  # "heads" or "sequences"
    sinks: bool = False
    mask: str = ""  # its axes: "bhqk", with 1 for each that is broadcast
    blocks: bool = False  # the mask, or the bias by -inf, hides large blocks, and not scattered scores
    bias: str = ""  # as mask
    wide_bias: bool = False  # float32
    packed: str = ""  # the sides with cu_seqlens: "q", "k" or "qk"
    limits: str = ""  # any of query_lengths, key_lengths and key_starts
    cache_rows: bool = False
    page_size: int = 0
    index_dtype: torch.dtype = torch.int32
    dlse: bool = False

    def __repr__(self):
        values = [(each.name, getattr(self, each.name), each.default) for each in dataclasses.fields(self)]
        changed = [f"{name}={dtype_name(value) or repr(value)}" for name, value, default in values if value != default]
        return f"Case({', '.join(changed)})"

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def arguments(self):
        """seqfuse.attention's keywords, and the upstream gradients under "dout" and "dlse"."""
        made = _Maker(self).arguments()
        if self.layout == "bhsd":
            made |= {name: made[name].transpose(1, 2).contiguous() for name in ("q", "k", "v", "dout")}
        scalars = {name: getattr(self, name) for name in _SCALARS}
        return {name: x.to(self.device) for name, x in made.items()} | scalars

    def check(self):
        arguments, references = _solved_once(self) if self.device == "cpu" else _solved(self)
        check(arguments, references, repr(self))

    def check_against_cpu(self):
        """For the sanitizers: racecheck itself fails in some of PyTorch's matrix products on the GPU."""
        _, references = _solved(self.but(device="cpu"))
        moved = [{name: value.to(self.device) for name, value in each.items()} for each in references]
        check(self.arguments(), moved, repr(self))


def run(arguments, function=seqfuse.attention):
    """Returns a dict of out, lse and, unless k and v are a cache, every gradient."""
    options = dict(arguments)
    upstream = {"out": options.pop("dout", None), "lse": options.pop("dlse", None)}
    inputs = {name: options.pop(name) for name in DIFFERENTIABLE if name in options}
    function = functools.partial(function, return_lse=True, **options)
    if "cache_rows" in options or "page_table" in options:
        return dict(zip(upstream, function(**inputs), strict=True))
    return run_with_gradients(function, inputs, upstream)


def with_faint_rows(case, bias=None):
    """The case's arguments, with this bias, by default the lowest finite one, throughout some rows."""
    arguments = case.arguments()
    arguments["bias"][:, :, 2:9] = bias or torch.finfo(arguments["bias"].dtype).min
    return arguments


def references_of(arguments, wrap=None):
    """The results in float64, and those of plain PyTorch in the inputs' dtype."""
    function = wrap(reference) if wrap else reference
    arguments = {name: value for name, value in arguments.items() if name not in KERNELS_ONLY}
    return run({name: widen(value) for name, value in arguments.items()}, function), run(arguments, function)


def check(arguments, references=None, title=""):
    """Runs the call, judges it and returns its results."""
    with seqfuse.record_calls() as calls:
        results = run(arguments)
    judge(results, arguments, references, f"{title} on {', '.join(call.kernel for call in calls)}")
    return results


def judge(results, arguments, references=None, title=""):
    """Holds each result to the error bound, lse to float32's precision, and rows that nothing reaches to zero."""
    exact, plain = references or references_of(arguments)
    floors, failures = _floors(arguments, exact), []
    for name, value in results.items():
        assert value.dtype == (torch.float32 if name == "lse" else arguments[name[1:] if name != "out" else "q"].dtype)
        try:
            assert_within_bound(value, exact[name], plain[name], name, floor=floors.get(name, 0))
            if name == "lse":
                _assert_precise(value, exact[name], arguments)
            elif name in ("out", "dq", "dk", "dv") and value.numel() > 0:
                stray = value[_unreached(name, exact, arguments)]
                assert not stray.any(), f"{name}: {int((stray != 0).sum())} values are not 0 in rows that nothing uses"
        except AssertionError as error:
            failures.append(f"  {error}\n    {_locate(name, value, exact[name], arguments)}")
    if failures:
        raise AssertionError("\n".join([title, *failures]))


def _floors(arguments, exact):
    if "dq" not in exact or exact["dq"].numel() == 0 or exact["dk"].numel() == 0:
        return {}
    floors = {}
    if "dsinks" in exact and arguments.get("dout") is not None:
        # It sums a term for each row, the sink's weight times dout . out. They cancel, and each has out's rounding.
        products = (widen(arguments["dout"]).nan_to_num() * exact["out"]).sum(dim=3)
        weights = (arguments["sinks"][:, None] - exact["lse"]).exp().nan_to_num(posinf=0)
        terms = weights * (products if arguments.get("layout") == "bhsd" else products.transpose(1, 2))
        floors["dsinks"] = torch.finfo(arguments["q"].dtype).eps * float(terms.norm(dim=(0, 2)).max())
    if float(exact["dq"].abs().max()) < 1e-12 and arguments.get("dout") is not None:
        # No query sees two keys. The scores' gradient, dout . v - dout . out, is then zero on paper and in PyTorch,
        # but in a kernel it may be the difference of two float32 sums that are taken in different orders.
        # With dropout, out is v / (1 - dropout), which a GPU's backward pass reads rounded to q's dtype.
        rounded = arguments["q"].dtype if arguments.get("dropout") and exact["dq"].is_cuda else torch.float32
        q, k, v, dout = (widen(arguments[name]).nan_to_num() for name in ("q", "k", "v", "dout"))
        rounding = torch.finfo(rounded).eps * float(dout.norm(dim=3).max() * v.norm(dim=3).max())
        scaled = rounding * (arguments.get("scale") or q.shape[3] ** -0.5)
        floors |= {"dq": scaled * float(k.abs().max()), "dk": scaled * float(q.norm(dim=(1, 2)).max())}
        floors["dbias"] = rounding * q[..., 0].numel() ** 0.5
    return floors


def _assert_precise(lse, exact, arguments):
    """The usual bound says little of lse, which plain PyTorch rounds to the inputs' dtype."""
    # A GPU's own tanh has 11 good bits, and the capped scores here stay under 8.
    approximate = arguments.get("softcap") and lse.is_cuda and arguments["q"].dtype != torch.float32
    close = torch.isclose(lse.double(), exact, rtol=1e-6, atol=2**-8 if approximate else 1e-4)
    assert close.all(), f"lse: {int((~close).sum())} of {close.numel()} values lack float32's precision"


def _unreached(name, exact, arguments):
    if name in ("out", "dq"):
        empty = exact["lse"].isneginf()
        return empty if arguments.get("layout") == "bhsd" else empty.transpose(1, 2)
    return (exact["dk"] == 0).all(dim=3) & (exact["dv"] == 0).all(dim=3)


def _locate(name, value, exact, arguments):
    """Where the largest errors lie, along each axis."""
    if value.shape != exact.shape:
        return ""
    errors = torch.where(value == exact, 0, value - exact).abs().nan_to_num(nan=torch.inf, posinf=torch.inf)
    places = (errors >= errors.max() / 4).nonzero()
    usual = "batch heads rows channels" if arguments.get("layout") == "bhsd" else "batch rows heads channels"
    spans = []
    for axis, indices in zip(_AXES.get(name, usual).split(), places.T, strict=False):
        runs = itertools.groupby(enumerate(indices.unique().tolist()), lambda pair: pair[1] - pair[0])
        words = [f"{run[0][1]}-{run[-1][1]}" if run[1:] else str(run[0][1]) for run in (list(x) for _, x in runs)]
        spans.append(f"{axis} {','.join(words if len(words) < 8 else [*words[:5], '...', words[-1]])}")
    return f"{int(value.isnan().sum())} NaN; the largest errors are in {'; '.join(spans)}"


def _solved(case):
    arguments = case.arguments()
    return arguments, references_of(arguments)


_solved_once = functools.lru_cache(maxsize=128)(_solved)


class _Maker:
    """Draws one case's tensors. They have the same values on every device."""

    def __init__(self, case):
        self.case = case
        seed = repr(case.but(device="cpu", deterministic=False))
        self.random = random.Random(seed)
        self.generator = torch.Generator().manual_seed(self.random.getrandbits(32))
        self.made = {}

    def arguments(self):
        case, made = self.case, self.made
        used_queries = self.side("q", case.queries, None, "query_lengths")
        used_keys = self.side("k", case.keys, "key_starts", "key_lengths")
        value_size = case.value_size or case.head_size
        made["q"] = self.rows(used_queries, case.heads, case.head_size)
        made["k"] = self.rows(used_keys, case.kv_heads, case.head_size)
        made["v"] = self.rows(used_keys, case.kv_heads, value_size)
        made["dout"] = self.rows(used_queries, case.heads, value_size)
        if case.dlse:
            made["dlse"] = self.rows(used_queries, case.heads, 1)[..., 0].float().transpose(1, 2).contiguous()
        if case.cache_rows:
            made["cache_rows"] = self.shuffle_keys(used_keys.new_ones(case.sequences))
        if case.page_size:
            self.page_keys(used_keys)
        self.scores(len(used_queries), used_queries.shape[1], used_keys.shape[1])
        return made

    def side(self, side, slots, starts_name, ends_name):
        """Makes the side's index tensors, and returns which of its (batch, length) rows are used."""
        case = self.case
        packed = side in case.packed
        if isinstance(slots, int):
            slots = self.some_lengths([slots] * case.sequences) if packed else [slots] * case.sequences
        ends = self.some_lengths(slots) if ends_name in case.limits else slots
        starts = [0] * len(slots)
        if ends_name in case.limits:
            self.made[ends_name] = self.indices(ends)
        if starts_name and starts_name in case.limits:
            starts = [self.random.randint(0, 2 * end // 3) for end in ends]
            self.made[starts_name] = self.indices(starts)
        if not packed:
            size = case.page_size if side == "k" and case.page_size else 1
            rows = torch.arange(slots[0] + -slots[0] % size)
            return (rows >= self.indices(starts)[:, None]) & (rows < self.indices(ends)[:, None])
        self.made[f"cu_seqlens_{side}"] = self.indices([0, *itertools.accumulate(slots)])
        used = [start <= row < end for slot, start, end in zip(slots, starts, ends, strict=True) for row in range(slot)]
        return torch.tensor([used + [False] * SPARE_ROWS])

    def some_lengths(self, most):
        """The longest stays as it is and, among four or more, one becomes 0."""
        whole = most.index(max(most))
        lengths = [each if index == whole else self.random.randint(0, each) for index, each in enumerate(most)]
        if len(most) >= 4:
            lengths[(whole + 2) % len(most)] = 0
        return lengths

    def indices(self, values):
        return torch.tensor(values, dtype=self.case.index_dtype)

    def randn(self, *shape):
        return torch.randn(shape, generator=self.generator)

    def rows(self, used, heads, size):
        values = self.randn(*used.shape, heads, size).to(self.case.dtype)
        return values.masked_fill_(~used[..., None, None], torch.nan)

    def shuffle_keys(self, used_items):
        """Moves the items of k and v about among a few more, and returns where each went."""
        places = torch.randperm(len(used_items) + 3, generator=self.generator)[: len(used_items)]
        for name in "kv":
            items = self.made[name]
            self.made[name] = items.new_full((len(items) + 3, *items.shape[1:]), torch.nan).index_copy(0, places, items)
        return places.masked_fill(~used_items, 2**31 - 1).to(self.case.index_dtype)

    def page_keys(self, used):
        size = self.case.page_size
        if "key_lengths" not in self.made and self.case.keys % size:
            self.made["key_lengths"] = self.indices([self.case.keys] * len(used))
        for name in "kv":
            self.made[name] = self.made[name].flatten(0, 1).unflatten(0, (-1, size))
        self.made["page_table"] = self.shuffle_keys(used.view(-1, size).any(dim=1)).view(len(used), -1)

    def scores(self, batch, queries, keys):
        case, made = self.case, self.made

        def shape_of(axes):
            return [1 if axis == "1" else n for axis, n in zip(axes, (batch, case.heads, queries, keys), strict=True)]

        if case.slopes:
            shape = (case.heads,) if case.slopes == "heads" else (case.sequences, case.heads)
            made["alibi_slopes"] = 0.5 ** (2 + 6 * torch.rand(shape, generator=self.generator))
        if case.sinks:
            made["sinks"] = 2 + 2 * self.randn(case.heads)
        if case.mask:
            made["mask"] = self.pattern(*shape_of(case.mask))
        if case.bias:
            made["bias"] = self.randn(*shape_of(case.bias)).to(torch.float32 if case.wide_bias else case.dtype)
            if case.blocks:
                made["bias"].masked_fill_(~self.pattern(*shape_of(case.bias)), -torch.inf)
        if case.dropout:
            made["dropout_seed"] = torch.tensor([self.random.getrandbits(64) - 2**63])

    def pattern(self, batch, heads, queries, keys):
        """True for two in three scores, or blocks. The blocks leave tiles that are hidden, whole and mixed."""
        height, width = (queries // 2 + 1, keys // 3 + 1) if self.case.blocks else (1, 1)
        coarse = self.randn(batch, heads, -(-queries // height), -(-keys // width)) > -0.43
        coarse.view(-1)[:1] = True
        return coarse[:, :, torch.arange(queries) // height][..., torch.arange(keys) // width]


def random_case(seed, device, kind):
    """A draw from all combinations of options. `kind` is "half", "decode", "fp32" or "d512"."""
    draw = random.Random(seed)

    def sometimes(share, *values, otherwise):
        return draw.choice(values) if draw.random() < share else otherwise

    longest = 400 if device == "cuda" and kind != "d512" else 90
    sizes = [32, 64, 64, 72, 96, 128, 128, 192, 256] if device == "cuda" else [8, 16, 20, 32, 64]
    head_size = {"d512": 512, "fp32": draw.choice([20, *sizes])}.get(kind) or draw.choice(sizes)
    kv_heads = draw.randint(1, 2)
    cache = sometimes(0.6 if kind == "decode" else 0.1, "rows", 1, 16, 24, 256, otherwise=None)
    axes = ["bhqk", "11qk", "b1qk", "1hqk", "b11k", "1h1k"]
    return Case(
        queries=draw.randint(1, 5) if kind == "decode" else draw.randint(20, longest // (3 if kind == "d512" else 1)),
        keys=draw.randint(20, longest * (3 if kind == "decode" else 1)),
        head_size=head_size,
        value_size=sometimes(0.2, *sizes, otherwise=None),
        dtype=torch.float32 if kind == "fp32" else draw.choice([torch.bfloat16, torch.float16]),
        device=device,
        sequences=draw.randint(3, 5) if kind == "decode" else draw.randint(1, 4 if device == "cuda" else 3),
        heads=kv_heads * draw.choice([4, 5, 8] if kind == "decode" else [1, 2, 3]),
        kv_heads=kv_heads,
        causal=draw.random() < 0.5,
        scale=sometimes(0.2, 0.02, 0.1, otherwise=None),
        window=sometimes(0.35, 9, (draw.randint(4, 150), -1), (-1, 30), (70, draw.randint(0, 90)), otherwise=None),
        chunk=sometimes(0.15, 16, 50, 128, otherwise=0),
        top_left=kind != "decode" and draw.random() < 0.2,
        softcap=sometimes(0.25, 1.5, 30.0, otherwise=0.0),
        dropout=sometimes(0.2, 0.1, 0.4, otherwise=0.0),
        layout=sometimes(0.25, "bhsd", otherwise="bshd"),
        deterministic=draw.random() < 0.3,
        splits=sometimes(0.5 if kind == "decode" else 0, 1, 2, 7, otherwise=0),
        batch_invariant=draw.random() < 0.15,
        slopes=sometimes(0.2, "heads", "sequences", otherwise=""),
        sinks=draw.random() < 0.25,
        mask=sometimes(0.2, *axes, otherwise=""),
        blocks=draw.random() < 0.5,
        bias=sometimes(0.2, *axes, otherwise=""),
        wide_bias=draw.random() < 0.4,
        packed=sometimes(0.35, *(["q"] if cache else ["qk", "qk", "qk", "q", "k"]), otherwise=""),
        limits=" ".join(name for name in ("query_lengths", "key_lengths", "key_starts") if draw.random() < 0.25),
        cache_rows=cache == "rows",
        page_size=cache if isinstance(cache, int) else 0,
        index_dtype=draw.choice([torch.int32, torch.int64]),
        dlse=draw.random() < 0.25,
    )
