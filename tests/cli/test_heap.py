import platform
import subprocess
import sys

import pytest

SCRIPT = """
import psutil, torch
from treefold.cli._devices import return_freed_memory

return_freed_memory()
torch.ones(2**22)  # freeing this would teach glibc to keep smaller tensors on its heap
before = psutil.Process().memory_info().rss
kept = [torch.ones(2**20) for _ in range(50)][9::10]
print((psutil.Process().memory_info().rss - before) // 2**20)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="about glibc's allocator")
def test_the_process_holds_only_its_live_tensors():
    grown = int(subprocess.check_output([sys.executable, "-c", SCRIPT]))
    assert 20 <= grown < 40  # MiB: five tensors of 4 are alive, of 200 allocated
