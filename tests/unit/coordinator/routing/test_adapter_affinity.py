import pytest

from coordinator.routing.adapter_index import AdapterIndex, RoutedAdapter
from coordinator.routing.node_view import NodeView
from coordinator.routing.router import Router, RoutingRequest
from kvrelay_common.cost_model.cache_shape import GroupSize
from kvrelay_common.cost_model.token_budget import TokenBudget
from tests.support.h100_costs import H100_COSTS

REQUEST = RoutingRequest(200, 100, 1, [], adapter=RoutedAdapter("mine", 8))
PRICED = {"token_budget": TokenBudget(H100_COSTS, 0.03), "groups": (GroupSize(131072),)}


def node(epoch, costs, streams=0, **adapters):
    load = {"unpinned_blocks": 28000, "streams": streams, "context_tokens": 300 * streams}
    return NodeView(epoch, 16, 65536, 256, adapters=AdapterIndex(2, 16, **adapters), **load, **costs)


def chosen(*nodes):
    return Router("never").place(REQUEST, [], nodes).decode.epoch


@pytest.mark.parametrize("costs", [{}, PRICED], ids=["unpriced", "priced"])
def test_the_node_that_has_the_adapter_wins_until_it_is_much_busier(costs):
    assert chosen(node(1, costs), node(2, costs, 2, on_host={"mine"})) == 2
    assert chosen(node(1, costs, on_host={"mine"}), node(2, costs, in_slots={"mine"})) == 2
    assert chosen(node(1, costs), node(2, costs, 60, in_slots={"mine"})) == 1


@pytest.mark.parametrize("costs", [{}, PRICED], ids=["unpriced", "priced"])
def test_a_node_whose_slots_are_all_in_use_is_passed_over(costs):
    assert chosen(node(1, costs, 2, on_host={"mine"}, in_use={"a", "b"}), node(2, costs, 10)) == 2


def test_a_burst_follows_its_first_request_before_any_heartbeat():
    nodes = node(1, {}), node(2, {})
    first = chosen(*nodes)
    nodes[first - 1].streams += 1
    assert chosen(*nodes) == first
