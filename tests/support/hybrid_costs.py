"""Made-up profiles: the H100's step times, with the caches of models that have windows or states."""

import dataclasses

from kvrelay_common.cost_model.cache_shape import GroupSize
from kvrelay_common.cost_model.model import ReadLimit
from tests.support.h100_costs import H100_COSTS, H100_PROFILE

TOKEN_BYTES, WINDOW, STATE_BYTES = 65536, 512, 144 << 20
WINDOW_GROUPS = (GroupSize(TOKEN_BYTES), *[GroupSize(TOKEN_BYTES, WINDOW)] * 3)
STATE_GROUPS = (GroupSize(TOKEN_BYTES), GroupSize(state_bytes=STATE_BYTES, state_blocks=144))

WINDOW_COSTS = dataclasses.replace(H100_COSTS, read_limits=(ReadLimit(WINDOW, 0.75),))
WINDOW_PROFILE = H100_PROFILE.model_copy(update={"cache_groups": WINDOW_GROUPS, "costs": WINDOW_COSTS})
STATE_PROFILE = H100_PROFILE.model_copy(update={"cache_groups": STATE_GROUPS})
