"""What the heat map can show. Importing this loads no NumPy."""

from typing import Literal

Measure = Literal["activation", "gradient", "update", "dead", "non_finite"]
