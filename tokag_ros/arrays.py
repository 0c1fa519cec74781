"""Type aliases for the NumPy arrays that all packages exchange."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

RgbImage = NDArray[np.uint8]  # [H, W, 3]
FloatMap = NDArray[np.float32]  # [rows, cols]
Mask = NDArray[np.bool_]
FloatArray = NDArray[Any]  # of any shape and precision
IndexArray = NDArray[Any]  # integers, of any shape
