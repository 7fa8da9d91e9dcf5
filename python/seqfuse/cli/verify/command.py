"""`seqfuse verify`, from flags to written results."""

import argparse
import dataclasses

import torch

from seqfuse._forms import devices
from seqfuse._text import counted
from seqfuse.cli.bench import cases, operators
from seqfuse.cli.bench.operators import Case
from seqfuse.cli.bench.timing import Ceilings
from seqfuse.cli.errors import UsageError
from seqfuse.cli.machine import check_gpu, describe_machine, machine_line
from seqfuse.cli.output import Output
from seqfuse.cli.verify import report
from seqfuse.cli.verify.checks import OWN_DEVICES, verify

# By device, what an operator is verified on if not its first stored case: a case, and changes to its shape. The
# unfused recurrences loop over tokens, so their cases are shorter and wider.
_CASES: dict[str, dict[str, tuple[str, dict[str, int]]]] = {
    "cuda": {
        "attention": ("attn-medium-d64", {}),
        "selective_scan": ("scan-130m", {"batch": 32, "seq": 512}),
        "gated_delta_rule": ("delta-train", {"batch": 16, "seq": 512}),
        "ssd": ("ssd-1.3b", {"batch": 8, "seq": 512}),
    },
    "cpu": {
        "attention": ("attn-d64-s1024-causal", {}),
        "causal_conv1d": ("conv-channel-first", {"seq": 512}),
        "gated_delta_rule": ("delta-train", {"seq": 256, "heads": 8, "v_heads": 8}),
        "selective_scan": ("scan-130m", {"seq": 128}),
        "ssd": ("ssd-1.3b", {"seq": 128}),
    },
}


def run(arguments: argparse.Namespace, output: Output) -> int:
    check_gpu(arguments.device)
    if arguments.device not in (None, *OWN_DEVICES) and not devices.is_available(arguments.device):
        raise UsageError(f"--device: got {arguments.device}, but torch sees none; expected {devices.best_device()}")
    operators.expect_name("OP", arguments.op)
    device = arguments.device or devices.best_device()
    dtype = arguments.dtype or ("float32" if device == "cpu" else "bfloat16")
    if arguments.shape:
        chosen = cases.custom(arguments.op or "attention", arguments.shape, device, [dtype])
    else:
        chosen = [default_case(op, device, dtype) for op in ([arguments.op] if arguments.op else operators.names())]

    machine, ceilings, results = describe_machine(device), Ceilings(device), []
    if device not in OWN_DEVICES:
        machine["name"] = f"{device}, beside {machine['name']}"
    output.print(machine_line(machine))
    if device in OWN_DEVICES:
        output.progress("measuring the device's ceilings")
        ceilings.both()
    for case in chosen:
        with torch.no_grad():
            results.append(verify(case, ceilings, not arguments.shape, output.progress))
        output.print("\n" + report.text(results[-1], ceilings.measured))

    failed = [result.case.op for result in results if not result.passed]
    verdict = f"FAIL: {', '.join(failed)}" if failed else f"PASS: {counted(len(results), 'operator')}"
    output.print("\n" + verdict)
    if "html" in output.targets:
        output.write("html", report.html(results, machine_line(machine), verdict, ceilings.measured))
    return output.finish(not failed, machine=machine, ceilings=ceilings.measured, results=results)


def default_case(op: str, device: str, dtype: str) -> Case:
    sized_for = device if device in OWN_DEVICES else "cpu"
    name, changes = _CASES[sized_for].get(op, ("*", {}))
    case = cases.select([name], op, sized_for, [dtype])[0]
    return dataclasses.replace(case, name="default", device=device, shape={**case.shape, **changes})
