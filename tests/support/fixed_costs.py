"""Makes a coordinator believe costs of the test's choosing, so that `auto` does not hang on timings."""

from coordinator.pools import member
from kvrelay_proto.costs.model import CostModel
from kvrelay_proto.costs.pace import Pace

# A token takes 10 ms, beside which any hand-off is cheap.
_SLOW = Pace(CostModel((1, 1000), (0.01, 10.0)))


def believe_slow_nodes(monkeypatch, share_a_device):
    """Call before the nodes join a coordinator in this process."""
    first_view = member._first_view

    def view_of(info):
        view = first_view(info)
        view.device_share = 1 if share_a_device else 0
        return view

    monkeypatch.setattr(member, "decode_pace", lambda message, info: _SLOW)
    monkeypatch.setattr(member, "_first_view", view_of)
