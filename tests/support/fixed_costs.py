"""Makes a coordinator believe costs of the test's choosing, so that `auto` does not hang on timings."""

from coordinator.cluster import node_client
from kvrelay_common.cost_model.model import CostModel
from kvrelay_common.cost_model.token_budget import TokenBudget

# A token takes 10 ms, beside which any hand-off is cheap.
_SLOW = TokenBudget(CostModel((1, 1000), (0.01, 10.0)))


def believe_slow_nodes(monkeypatch, share_a_device):
    """Call before the nodes join a coordinator in this process."""
    first_view = node_client._first_view

    def view_of(info):
        view = first_view(info)
        view.device_share = 1 if share_a_device else 0
        return view

    monkeypatch.setattr(node_client, "decode_token_budget", lambda message, info: _SLOW)
    monkeypatch.setattr(node_client, "_first_view", view_of)
