"""HTTP calls, and reading a scrape as Prometheus would."""

import asyncio
import json
import urllib.error
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fetch(url, body=None, method=None, **headers):
    """The status, the headers and the text."""
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(
        url, data, {"content-type": "application/json", **headers}, method=method
    )
    try:
        response = _DIRECT.open(request, timeout=60)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.headers, response.read().decode()


class Scrape:
    def __init__(self, text):
        self.text = text
        self.samples = [
            sample for family in text_string_to_metric_families(text) for sample in family.samples
        ]

    def __call__(self, name, **labels):
        """The sum of the series that match. There must be one."""
        values = [
            sample.value
            for sample in self.samples
            if sample.name == f"kvrelay_{name}" and labels.items() <= sample.labels.items()
        ]
        assert values, f"no series {name} {labels}"
        return sum(values)


async def scrape(lab):
    """With the nodes' loads as they are now, not as of their last heartbeats."""
    await asyncio.to_thread(fetch, f"{lab.coordinator.url}/admin/status")
    return Scrape((await asyncio.to_thread(fetch, f"{lab.coordinator.url}/metrics"))[2])
