"""The costs of a mixture of experts, whose steps read more experts as they hold more sequences."""

import dataclasses
import json
import math
import random
import statistics

import pytest

from coordinator.routing.node_view import NodeView, Work
from kvrelay_common.cost_model.messages import decode_token_budget, encode_token_budget
from kvrelay_common.cost_model.model import CostModel
from kvrelay_common.cost_model.profile import read_profile, write_profile
from kvrelay_common.cost_model.token_budget import TokenBudget
from kvrelay_proto.v1 import node_pb2
from node_runtime.scheduler.output import SchedulerOutput
from node_runtime.step_costs.cost_estimator import StepCostEstimator
from node_runtime.step_costs.fit import StepFit
from node_runtime.worker.cost_probe import probe_costs
from node_runtime.worker.hardware_info import Hardware
from tests.support.h100_costs import H100_COSTS, H100_PROFILE
from tests.support.runner_driver import cpu_runner
from tests.support.tiny_mixtures import tiny_mixture
from tests.support.tiny_models import tiny_model
from tests.unit.node_runtime.scheduler.test_token_budget import Node

MOE_COSTS = dataclasses.replace(H100_COSTS, expert_seconds=0.012, expert_share=1 / 16)
SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 8192)
GUESS = CostModel(SIZES, tuple(0.003 * math.hypot(1, size / 250) for size in SIZES), 2e-6, 8e-8, 2e-9)


def test_further_rows_read_ever_fewer_new_experts():
    costs = CostModel((1, 100), (1.0, 1.0), expert_seconds=8.0, expert_share=0.5)
    assert [costs.step_seconds(50, rows, 0) for rows in (0, 1, 2, 3, 4)] == [1, 1, 5, 7, 8]


def running_error(guess, prompt_choices):
    """On made-up steps like an H100's, in which a prompt's tokens make so many independent choices."""
    estimator, rng, errors = StepCostEstimator(StepFit(guess)), random.Random(0), []
    for _ in range(800):
        rows = int(2 ** rng.uniform(0, 8))
        plan = SchedulerOutput(starts=[rng.randrange(1000)] * rows, counts=[1] * rows)
        plan.counts[-1] = prompt = rng.choice([1, int(2 ** rng.uniform(1, 11))])
        load = H100_COSTS.load(plan.starts, plan.counts)
        experts = 1 - (15 / 16) ** (rows - 1 + prompt_choices(prompt))
        seconds = 0.002 + 0.02 * experts + 1e-5 * load.tokens + 5e-8 * load.context + 1.5e-9 * load.pairs
        errors.append(abs(estimator.token_budget.costs.step_seconds(*load) / seconds - 1))
        estimator.observe(plan, seconds)
    return statistics.quantiles(errors[400:], n=10)[-1]


def test_the_fit_holds_whether_or_not_a_prompts_tokens_choose_alike():
    guess = dataclasses.replace(GUESS, expert_seconds=0.012, expert_share=1 / 16)
    alike, apart = lambda tokens: 1 + 1.2 * math.log(tokens), lambda tokens: tokens
    assert running_error(guess, alike) < 0.1 and running_error(guess, apart) < 0.1
    assert running_error(GUESS, alike) > 0.2


def test_the_experts_of_prompts_that_ride_along_count_towards_the_target():
    node, rng = Node(itl=0.02, costs=MOE_COSTS), random.Random(0)
    node.add(100, 400)
    for step in range(300):
        for _ in range(12 * (step % 30 == 5)):
            node.add(rng.choice([20, 60]), 2)
        node.step()
    assert 0.016 < max(node.gaps) <= 0.02


@pytest.mark.parametrize("streams", [8, 32])
def test_the_experts_of_streams_leave_less_room_for_a_long_prompt(streams):
    node = Node(itl=0.03, costs=MOE_COSTS)
    for _ in range(streams):
        node.add(30, 500)
    node.step()
    node.finish(node.add(6000))
    assert 0.024 < max(node.gaps) <= 0.03
    dense = TokenBudget(H100_COSTS, 0.03).prompt_tokens(streams, 0, 8192)
    assert TokenBudget(MOE_COSTS, 0.03).prompt_tokens(streams, 0, 8192) < 0.9 * dense


def test_the_router_counts_the_experts_of_a_nodes_streams():
    def stream_load(costs):
        view = NodeView(1, 16, 4096, 256, token_budget=TokenBudget(costs), unpinned_blocks=1000)
        view.add(Work(streams=16))
        return view.stream_load

    assert stream_load(MOE_COSTS) > 10 * stream_load(H100_COSTS)


@pytest.mark.parametrize(("model", "share"), [(tiny_mixture, 0.25), (tiny_model, 0)])
def test_only_a_mixture_prices_experts_and_its_coordinator_hears_of_them(model, share):
    costs = probe_costs(cpu_runner(model()), Hardware("cpu", "cores", is_accelerator=False)).model()
    assert costs.expert_share == share and bool(costs.expert_seconds) == bool(share)
    assert costs.curve_tokens[1] == (2 if share else 4)
    assert decode_token_budget(encode_token_budget(TokenBudget(costs)), node_pb2.NodeInfo()).costs == costs


def test_a_profile_keeps_the_experts_and_opens_without_them(tmp_path):
    path = tmp_path / "profile.json"
    write_profile(H100_PROFILE.model_copy(update={"costs": MOE_COSTS}), path)
    assert read_profile(path).costs == MOE_COSTS
    content = json.loads(path.read_text())
    del content["costs"]["expert_seconds"], content["costs"]["expert_share"]
    path.write_text(json.dumps(content))
    assert read_profile(path) == H100_PROFILE
