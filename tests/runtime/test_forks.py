import subprocess
import sys

import pytest
import torch

from icl_engine.errors import ModelError
from icl_engine.runtime.forks import DeviceLock

PROGRAM = """
import os, signal, sys, threading, torch
import icl_engine as icl

torch.set_num_threads(2)
engine, prompts = icl.Engine.load(sys.argv[1], "cpu"), ["it is a film " * 20] * 3
expected = engine.generate(prompts, 4)
inside, leave = threading.Event(), threading.Event()


def hold():
    with engine.computing():
        inside.set()
        leave.wait()


threading.Thread(target=hold).start()
inside.wait()
if (child := os.fork()) == 0:
    signal.alarm(60)
    fresh = icl.Engine.load(sys.argv[1], "cpu")
    os._exit(not engine.generate(prompts, 4) == fresh.generate(prompts, 4) == expected)
leave.set()
assert os.waitpid(child, 0)[1] == 0 and torch.get_num_threads() == 2
"""


def test_a_forked_child_generates_what_its_parent_does(tiny):
    ended = subprocess.run([sys.executable, "-c", PROGRAM, tiny])
    assert ended.returncode == 0


def test_a_child_is_told_how_to_use_cuda(monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    monkeypatch.setattr(DeviceLock, "_used", set())
    with (device_lock := DeviceLock(torch.device("cuda"))).held():
        DeviceLock.after_fork()
    with pytest.raises(ModelError, match="spawn"), device_lock.held():
        pass
