"""The sizes and the writer of random_models' BitNet."""

from functools import partial

import random_models

CONFIG = random_models.BITNET.config
LINEARS = random_models.BITNET.linears
NORMS = random_models.BITNET.norms
write = partial(random_models.write, "bitnet")
