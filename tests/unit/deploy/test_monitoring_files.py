"""deploy/monitoring and the manual name only what /metrics has."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from coordinator.observability import outcomes
from tests.support.admin_calls import scrape

ROOT = Path(__file__).parents[3]
FOLDER = ROOT / "deploy" / "monitoring"
MANUAL = (ROOT / "docs" / "guides" / "monitoring.md").read_text()
(ALERTS,) = (group["rules"] for group in yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"])
GRAFANA = json.loads((FOLDER / "grafana-dashboard.json").read_text())
PANEL_QUERIES = [target["expr"] for panel in GRAFANA["panels"] for target in panel["targets"]]

needs_promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not on the PATH")


def promtool(*arguments, **options):
    result = subprocess.run(["promtool", *map(str, arguments)], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr


async def test_every_series_and_label_value_that_is_named_exists(lab):
    await lab.pair()
    scraped = await scrape(lab)
    queries = [
        *(alert["expr"] for alert in ALERTS),
        *PANEL_QUERIES,
        GRAFANA["templating"]["list"][1]["query"],
    ]
    for query in queries:
        selectors = re.findall(r"\b((?:kvrelay|process)_\w+|up\b)(\{.*?\})?", query)
        assert selectors, query
        labels = {"job", "instance"}
        for name, matchers in selectors:
            series = [sample.labels for sample in scraped.samples if sample.name == name]
            assert series or name == "up", name
            labels.update(*series)
            for label, values in re.findall(r'(\w+)=~?"(.*?)"', matchers):
                assert label == "job" or set(values.split("|")) <= {each[label] for each in series}, query
        assert set(re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query)))) <= labels, query

    served = set(re.findall(r"^# TYPE kvrelay_(\w+)", scraped.text, re.MULTILINE))
    table = MANUAL.partition("## Metrics")[2].partition("\n## ")[0]
    assert set(re.findall(r"`(\w+)`", " ".join(re.findall(r"^\|(.*?)\|", table, re.MULTILINE)))) == served


def test_the_alert_on_failures_leaves_out_what_the_verdict_does():
    (query,) = (each["expr"] for each in ALERTS if each["alert"] == "KvrelayRequestsFailing")
    assert re.search(r'outcome!~"(.*?)"', query)[1].split("|") == [*outcomes.NOT_ERRORS, *outcomes.INVALID]


def test_the_manual_says_what_to_do_about_each_alert():
    assert set(re.findall(r"^\| `(Kvrelay\w+)`", MANUAL, re.MULTILINE)) == {each["alert"] for each in ALERTS}


@needs_promtool
async def test_prometheus_accepts_the_scrape_the_files_and_grafanas_queries(lab, tmp_path):
    await lab.pair()
    # Its linter objects to the colon in vLLM's names.
    promtool("check", "metrics", input=(await scrape(lab)).text.replace("vllm:", "vllm_"))
    promtool("check", "config", FOLDER / "prometheus.yml")
    rules = [
        {"record": f"panel:{place}", "expr": query.replace("$__rate_interval", "1m")}
        for place, query in enumerate(PANEL_QUERIES)
    ]
    (tmp_path / "panels.yml").write_text(yaml.safe_dump({"groups": [{"name": "panels", "rules": rules}]}))
    promtool("check", "rules", tmp_path / "panels.yml")


@needs_promtool
@pytest.mark.parametrize("is_sick", [False, True])
def test_each_alert_fires_on_a_sick_cluster_and_none_on_a_healthy_one(tmp_path, is_sick):
    def series(name, labels, healthy, sick):
        return {"series": f'{name}{{job="kvrelay",{labels}}}', "values": f"{sick if is_sick else healthy}x20"}

    inputs = [
        series("up", "", "1+0", "0+0"),
        series("process_cpu_seconds_total", "", "0+20", "0+58"),
        series("kvrelay_serving", "", "1+0", "0+0"),
        series("kvrelay_requests_total", 'outcome="finished"', "0+1000", "0+1000"),
        series("kvrelay_requests_total", 'outcome="timed_out"', "0+1", "0+50"),
        series("kvrelay_bottleneck", 'stage="prompt"', "0+0", "1+0"),
        series("kvrelay_preemptions_total", 'node="a"', "0+1", "0+30"),
        series("kvrelay_node_losses_total", 'pool="decode"', "3+0", "0+1"),
        series("kvrelay_nodes", 'pool="decode",state="failed"', "0+0", "1+0"),
        series("kvrelay_recoveries_total", 'node="a",cause="handoff"', "2+0", "0+9"),
    ]
    for latency in ("kvrelay_time_to_first_token", "kvrelay_inter_token_latency"):
        inputs += [
            series(f"{latency}_target_seconds", "", "1+0", "1+0"),
            series(f"{latency}_seconds_bucket", 'le="1.0"', "0+96", "0+94"),
            series(f"{latency}_seconds_bucket", 'le="2.5"', "0+100", "0+100"),
            series(f"{latency}_seconds_bucket", 'le="+Inf"', "0+100", "0+100"),
        ]
    firing = [{"labels": f'{{alertname="{each["alert"]}"}}', "value": 1} for each in ALERTS if is_sick]
    check = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "20m"}
    case = {"interval": "1m", "input_series": inputs, "promql_expr_test": [check | {"exp_samples": firing}]}
    (tmp_path / "test.yml").write_text(
        yaml.safe_dump({"rule_files": [str(FOLDER / "alerts.yml")], "tests": [case]})
    )
    promtool("test", "rules", tmp_path / "test.yml")
