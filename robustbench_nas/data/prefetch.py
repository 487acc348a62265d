"""Batches of images, with files decoded while the model works on earlier ones."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice

import torch
from torch import Tensor

from robustbench_nas.data.files import FileImages, decoding_threads
from robustbench_nas.data.images import Images, as_floats

BATCHES_AHEAD = 2


def prefetched(
    images: Images, batches_of_rows: Iterable[Tensor], device: torch.device | str
) -> Iterator[Tensor]:
    """Yields `images.batch(rows, device)` for each of `batches_of_rows`.

    For images on disk, `batches_of_rows` is read `BATCHES_AHEAD` early. So it must not draw from a random
    stream that the loop also uses.
    """
    if not isinstance(images, FileImages):
        yield from (images.batch(rows, device) for rows in batches_of_rows)
        return
    with decoding_threads() as threads:
        started = (images.start_decoding(rows, threads) for rows in batches_of_rows)
        waiting = deque(islice(started, BATCHES_AHEAD))
        while waiting:
            waiting.extend(islice(started, 1))
            finish = waiting.popleft()
            yield as_floats(finish().to(device))
