import threading

import pytest
import torch

from robustbench_nas.core.errors import InputError
from robustbench_nas.data.prefetch import BATCHES_AHEAD, prefetched
from robustbench_nas.data.reading.decoding import Decoder
from tests.data.test_folders import opened, write

# Only a failing test waits this long.
PATIENCE = 30


@pytest.fixture
def images(tmp_path):
    write(tmp_path, *(f"{name}/{number}.png" for name in "ab" for number in range(6)))
    return opened(tmp_path).load("test")


@pytest.mark.parametrize("in_memory", [False, True])
def test_it_gives_what_batch_gives(images, in_memory):
    batches = torch.randperm(12, generator=torch.Generator().manual_seed(0)).split(5)
    got = list(prefetched(images.to("cpu") if in_memory else images, batches, "cpu"))
    torch.testing.assert_close(got, [images.batch(rows, "cpu") for rows in batches], rtol=0, atol=0)


def test_files_are_decoded_ahead_in_parallel_and_not_far_ahead(images, monkeypatch):
    decode, pair, decoded, threads = Decoder.__call__, threading.Barrier(2), threading.Semaphore(0), set()

    def in_pairs(decoder, path):
        pair.wait(PATIENCE)
        threads.add(threading.current_thread())
        decoded.release()
        return decode(decoder, path)

    monkeypatch.setattr(Decoder, "__call__", in_pairs)
    assert torch.get_num_threads() == 1
    wanted = iter(torch.arange(12).split(2))
    batches = prefetched(images, wanted, "cpu")
    next(batches)
    assert all(decoded.acquire(timeout=PATIENCE) for _ in range(2 * (1 + BATCHES_AHEAD)))
    assert len(list(wanted)) == 6 - (1 + BATCHES_AHEAD)
    assert threading.current_thread() not in threads
    batches.close()
    assert not any(thread.is_alive() for thread in threads)


def test_a_file_that_cannot_be_read_is_named(images, tmp_path):
    (tmp_path / "b/5.png").write_bytes(b"")
    with pytest.raises(InputError, match=r"5\.png"):
        list(prefetched(images, torch.arange(12).split(2), "cpu"))
