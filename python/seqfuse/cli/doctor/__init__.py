"""`seqfuse doctor`: what is installed, what is wrong with it, and the commands that mend it. It never imports torch."""

import argparse
import textwrap
from collections.abc import Callable

from seqfuse._text import counted, printable, table
from seqfuse.cli.doctor.diagnosis import diagnose
from seqfuse.cli.doctor.survey import Survey, gather
from seqfuse.cli.output import Output, add_flags


def add_command(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser(
        "doctor",
        help="check torch, the driver, the devices and the peers' import names",
        description="Describes this machine and environment, and gives each problem's cause and fix. Other packages "
        "are imported in child processes, so a crash is only a finding.",
        allow_abbrev=False,
    )
    parser.set_defaults(run=_run)
    add_flags(parser, html=False)


def _run(arguments: argparse.Namespace) -> int:
    output = Output(arguments)
    found = gather(output.progress)
    problems = diagnose(found)
    output.print("\n".join(table(_rows(found))))
    for problem in problems:
        output.print(f"\n{problem.severity.upper()}  {printable(problem.summary)}")
        output.print(
            textwrap.fill(printable(problem.cause), 120, initial_indent="  cause  ", subsequent_indent=" " * 9)
        )
        output.print(f"  fix    {printable(problem.fix)}")
    errors = sum(problem.severity == "error" for problem in problems)
    tally = f"{counted(errors, 'error')}, {counted(len(problems) - errors, 'warning')}"
    output.print(f"\n{'FAIL' if errors else 'PASS'}: {tally}")
    return output.finish(not errors, **vars(found), problems=problems)


def _rows(found: Survey) -> list[tuple[str, str]]:
    build, cpu, driver, torch, ascend = found.build, found.cpu, found.driver, found.torch, found.ascend
    archs = ", ".join(f"sm_{arch}" for arch in build.cuda_archs)
    kernels = f"built with CUDA {build.cuda}: Hopper's kernels, portable ones for {archs}" if archs else "CPU only"
    flavour = f"CUDA {torch.cuda} build" if torch.cuda else "no CUDA"
    threads = f", torch uses {counted(torch.threads, 'thread')}" if torch.threads else ""
    rows = [
        ("seqfuse", f"{build.version}, {kernels}"),
        ("system", found.system.os),
        ("Python", f"{found.system.python} at {found.system.executable}"),
        ("torch", f"{torch.version}, {flavour}" if torch.status == "ok" else _state(torch.status, torch.version)),
        ("Triton", found.triton or "not installed"),
        ("CPU", f"{cpu.name}, {counted(cpu.cores, 'core')}{threads}; kernels: {cpu.isa or 'none'}"),
        ("driver", f"NVIDIA {driver.version or '?'}, for CUDA up to {driver.cuda}" if driver else "no NVIDIA driver"),
    ]
    for gpu in found.gpus:
        about = f"{gpu.name}, {gpu.memory_bytes / 2**30:.0f} GiB, compute capability {gpu.capability}"
        rows.append((f"GPU {gpu.index}", f"{about}; kernels: {', '.join(gpu.kernels) or 'none'}"))
    if ascend is None:
        rows.append(("Ascend", "not found"))
    else:
        environment = "set" if ascend.environment_set else "not set"
        versions = f"driver {ascend.driver or 'not found'}, CANN {ascend.cann or 'not found'}"
        rows.append(("Ascend", f"{counted(ascend.devices, 'NPU')}, {versions}, environment {environment}"))
        rows.append(("torch_npu", _state(ascend.torch_npu.status, ascend.torch_npu.version)))
    for module in found.imports:
        provider = {"shim": "seqfuse, through its shim ", "original": f"{module.distribution} "}.get(
            module.provider or ""
        )
        rows.append((module.name, (provider or "") + _state(module.status, module.version)))
    return rows


def _state(status: str, version: str | None) -> str:
    if status == "absent":
        return "not installed"
    return (version or "of unknown version") + ("" if status == "ok" else f", {status}")
