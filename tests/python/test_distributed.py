"""Context parallelism, DDP and FSDP under torchrun, with gloo on the loopback interface.

A launch is slow, so there is one for each number of ranks, and it runs all of distributed_checks.py.
"""

import json
import os
import pathlib
import socket
import subprocess
import sys
import tempfile

import pytest
import torch

from seqfuse import distributed

CHECKS = str(pathlib.Path(__file__).with_name("distributed_checks.py"))

# On the CPU the ranks are forks of a launcher that has done their slow imports once. CUDA does not survive a fork.
PRELOADED = "import torch._dynamo, torch.distributed.fsdp, torch.distributed.run as run; run.main()"
TORCHRUN = {"cpu": ["-c", PRELOADED, "--start-method=fork", "--run-path"], "cuda": ["-m", "torch.distributed.run"]}


def run_checks(device, ranks):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
    }
    if device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, *TORCHRUN[device], f"--nproc-per-node={ranks}"]
        command += ["--master-addr=127.0.0.1", f"--master-port={port}", CHECKS, device, folder]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr[-8000:]
        reports = [json.loads(pathlib.Path(folder, f"{rank}.json").read_text()) for rank in range(ranks)]
    assert all(len(report) > 20 for report in reports)
    failures = [
        f"{name} on rank {rank}: {why}" for rank, each in enumerate(reports) for name, why in each.items() if why
    ]
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_give_what_one_process_gives(ranks):
    run_checks("cpu", ranks)


@pytest.mark.gpu
def test_ranks_that_share_a_gpu_give_what_one_process_gives():
    run_checks("cuda", 4)


def test_a_call_without_a_process_group_says_so():
    with pytest.raises(RuntimeError, match="init_process_group"):
        distributed.shard(torch.zeros(4), 0)
