from kvrelay.tools.bench import teams
from kvrelay.tools.harness import Harness
from kvrelay_common.settings.cluster import read_settings
from tests.support.tiny_models import tiny_model


async def test_the_teams_suite_floods_a_node_and_counts_each_teams_tokens():
    settings = read_settings(model=str(tiny_model()), device="cpu", prompt_nodes=0)
    harness, load = Harness(settings, lambda *stage: None), teams.Load(slots=4, prompt=8, output=32)
    first_token, error = [figure async for figure in teams.figures(harness, load, seconds=0.2)]
    assert first_token.value > 0 and all(first_token.details["requests"].values())
    assert set(error.details["shares"]) == {"heavy", "light"} and sum(error.details["tokens"].values())
