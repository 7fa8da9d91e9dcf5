"""Calls from several threads at once, and from threads that outlive the program."""

import subprocess
import sys

import pytest
import torch

import thread_cases

DAEMONS = """
import threading, numpy, seqfuse
x, started = numpy.ones(({rows}, 64), numpy.float32), threading.Semaphore(0)
def work():
    while True:
        seqfuse.rms_norm(x)
        started.release()
for _ in range(3):
    threading.Thread(target=work, daemon=True).start()
for _ in range(6):
    started.acquire()
"""


@pytest.mark.parametrize("name", thread_cases.CASES)
def test_eight_threads_give_the_bits_of_one(name):
    thread_cases.check(name, torch.bfloat16, "cpu", 30)


@pytest.mark.gpu
def test_eight_threads_on_their_own_streams_give_the_bits_of_one():
    """In a new process, so that the threads race to open the driver and to load each kernel too."""
    done = subprocess.run([sys.executable, thread_cases.__file__], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    assert len(done.stdout.splitlines()) == 3 * len(thread_cases.CASES)


@pytest.mark.parametrize("rows", [1, 4000])
def test_a_program_may_end_while_daemon_threads_are_in_calls(rows):
    done = subprocess.run([sys.executable, "-c", DAEMONS.format(rows=rows)], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
