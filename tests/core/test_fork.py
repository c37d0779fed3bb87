"""A child runs, whatever another thread of its parent was doing at the fork."""

import pytest

from tests.support import posix_only, run_python

pytestmark = posix_only

# Runs `work` on a thread, and forks as soon as that enters a function that `caught` picks.
PROGRAM = """
import os, signal, sys, threading, time

def work():
    {work}

def trace(frame, event, argument):
    name, file = frame.f_code.co_name, frame.f_code.co_filename
    if not inside.is_set() and {caught}:
        inside.set()
        time.sleep(0.3)

a, inside = np.ones((3, 3), "f"), threading.Event()
threading.settrace(trace)
threading.Thread(target=work).start()
assert inside.wait(100)
threading.settrace(None)
if (child := os.fork()) == 0:
    signal.alarm(60)
    work()
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.parametrize(
    ("work", "caught"),
    [
        ("gs.matmul(a, a)", "name == '<module>' and 'gemmsmith' in file"),
        ("gs.matmul(a, a)", "name == '<module>' and 'llvmlite' in file"),
        ("gs.quantize(a, 'int4')", "name == '<module>' and 'ml_dtypes' in file"),
        ("gs.matmul(a, a)", "name == '__exit__' and 'llvmlite' in file"),
        ("gs.explain(a, a).candidates", "name == 'candidates'"),
    ],
    ids=["importing us", "importing llvmlite", "importing ml_dtypes", "inside LLVM", "a cached property"],
)
def test_fork_while_another_thread_holds_a_lock(work, caught):
    run_python(PROGRAM.format(work=work, caught=caught))
