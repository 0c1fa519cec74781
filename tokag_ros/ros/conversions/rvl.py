"""Decoder for the RVL format of compressed_depth_image_transport (Wilson, ISS 2017).

The payload is the image size and a stream of variable-length integers. The stream is a sequence
of runs: a count of zero pixels, a count N of non-zero pixels, then N zigzag-coded differences
between consecutive non-zero pixels.
"""

from __future__ import annotations

import struct

import numpy as np
from numpy.typing import NDArray

from tokag_ros.core.errors import BadInput, check_image_size

_SIZE_HEADER = struct.Struct("<II")  # width, height
_WORD_BYTES = 4
_DATA_BITS = 3  # Each nibble has three data bits and one continuation bit.
_CONTINUATION_BIT = 1 << _DATA_BITS
_MAX_NIBBLE_COUNT = 10  # the maximum length of one integer, as in the plugin's decoder


def decode_rvl(payload: bytes) -> NDArray[np.uint16]:
    """Return the [height, width] image in `payload`. Raises BadInput if it is malformed."""
    if len(payload) < _SIZE_HEADER.size:
        raise BadInput(f"the RVL depth image is truncated: {len(payload)} bytes hold no image size")
    width, height = _SIZE_HEADER.unpack_from(payload)
    check_image_size(width, height)
    word_count = (len(payload) - _SIZE_HEADER.size) // _WORD_BYTES
    integers = _decode_varints(np.frombuffer(payload, "<u4", word_count, _SIZE_HEADER.size))
    run_starts, end_index = _find_runs(integers, width, height)

    count_indices = np.column_stack([run_starts, run_starts + 1]).ravel()
    zigzag = np.delete(integers[:end_index], count_indices)
    differences = (zigzag >> 1) ^ -(zigzag & 1)
    is_nonzero = np.tile([False, True], len(run_starts)).repeat(integers[count_indices])
    pixels = np.zeros(width * height, np.uint16)
    pixels[is_nonzero] = np.cumsum(differences.astype(np.uint16), dtype=np.uint16)  # modulo 2**16
    return pixels.reshape(height, width)


def _decode_varints(words: NDArray[np.uint32]) -> NDArray[np.int32]:
    """Return the integers in `words`, whose nibbles are ordered from the most significant."""
    octets = words.astype(">u4").view(np.uint8)
    nibbles = np.column_stack([octets >> 4, octets & 0xF]).ravel()
    last_indices = np.flatnonzero(nibbles < _CONTINUATION_BIT)
    nibble_counts = np.diff(last_indices, prepend=-1)
    # An integer's last nibble is its most significant. Each pass appends one less significant
    # nibble to the integers that have one.
    integers = nibbles[last_indices].astype(np.int32)
    pending = np.flatnonzero(nibble_counts > 1)
    for offset in range(1, _MAX_NIBBLE_COUNT):
        data_bits = nibbles[last_indices[pending] - offset] ^ _CONTINUATION_BIT
        integers[pending] = integers[pending] << _DATA_BITS | data_bits
        pending = pending[nibble_counts[pending] > offset + 1]
    if pending.size:
        raise BadInput(
            f"the RVL depth image is corrupt: an integer has over {_MAX_NIBBLE_COUNT} nibbles"
        )
    return integers


def _find_runs(
    integers: NDArray[np.int32], width: int, height: int
) -> tuple[NDArray[np.intp], int]:
    """Return the index of each run in `integers`, and the index after the last run.

    A run's index depends on the previous run's length, so this loops, over runs and not pixels.
    """
    values, value_count = integers.data, len(integers)
    run_starts, index, remaining_pixel_count = [], 0, width * height
    while remaining_pixel_count > 0 and index + 2 <= value_count:
        run_starts.append(index)
        remaining_pixel_count -= values[index] + values[index + 1]
        index += 2 + values[index + 1]
    if remaining_pixel_count or index > value_count:
        raise BadInput(
            f"the RVL depth image is truncated or corrupt: its runs do not hold {width} x {height} "
            "pixels; check its publisher"
        )
    return np.array(run_starts, np.intp), index
