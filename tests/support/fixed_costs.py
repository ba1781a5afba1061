"""Makes a coordinator believe costs of the test's choosing, so that `auto` does not hang on timings."""

from coordinator.cluster import node_client
from coordinator.routing.cost_estimator import Candidate, CostEstimator
from coordinator.routing.router import Router
from kvrelay_common.cost_model.model import CostModel
from kvrelay_common.cost_model.token_budget import TokenBudget

# A token takes 10 ms, beside which any hand-off is cheap.
_SLOW = TokenBudget(CostModel((1, 1000), (0.01, 10.0)))


class SplitAtHead(Router):
    """Splits every prompt at one place."""

    def __init__(self, head):
        super().__init__("auto")
        self.head = head

    def place(self, demand, prompt_nodes, decode_nodes):
        if not (prompt_nodes and demand.may_split):
            return super().place(demand, prompt_nodes, decode_nodes)
        nodes = (
            Candidate(view, view.cached_blocks(demand.keys) * 16) for view in (*prompt_nodes, *decode_nodes)
        )
        return self._settle(demand, CostEstimator(demand, 1).partial(*nodes, self.head), "partial")


def believe_slow_nodes(monkeypatch, share_a_device):
    """Call before the nodes join a coordinator in this process."""
    first_view = node_client._first_view

    def view_of(info):
        view = first_view(info)
        view.device_share = 1 if share_a_device else 0
        return view

    monkeypatch.setattr(node_client, "decode_token_budget", lambda message, info: _SLOW)
    monkeypatch.setattr(node_client, "_first_view", view_of)
