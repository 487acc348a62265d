import platform
import subprocess
import sys

import pytest

PASSES = """
import resource
import torch
from robustbench_nas.runtime.memory import freed_memory_kept

def faults_of_a_second_pass():
    for _ in range(2):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        [bytearray(2**23) for _ in range(32)]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

with freed_memory_kept(torch.device("cpu")):
    kept = faults_of_a_second_pass()
print(kept, faults_of_a_second_pass())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it sets glibc's allocator")
def test_freed_memory_is_kept_for_the_next_pass_and_only_meanwhile():
    # In a process of its own, no holes in the heap can serve the passes.
    kept, afterwards = map(int, subprocess.check_output([sys.executable, "-c", PASSES]).split())
    assert 10 * kept < afterwards
