import platform
import subprocess
import sys

import pytest

PASSES = """
import resource
from robustbench_nas.execution.allocator import keep_freed_memory

def faults_of_a_second_pass():
    for _ in range(2):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        [bytearray(2**23) for _ in range(32)]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

before = faults_of_a_second_pass()
keep_freed_memory()
print(faults_of_a_second_pass(), before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it sets glibc's allocator")
def test_freed_memory_is_kept_for_the_next_pass():
    # In a process of its own, no holes in the heap can serve the passes.
    kept, before = map(int, subprocess.check_output([sys.executable, "-c", PASSES]).split())
    assert 10 * kept < before
