"""The page in a real Chromium, against real nodes."""

import asyncio
import itertools
import re
import shutil

import pytest

from coordinator.observability.history import STALL_SECONDS
from kvrelay_common.settings.tenants import key_hash
from kvrelay_proto.errors import Reason
from tests.integration.cluster.test_scaling import LabLauncher
from tests.support.admin_calls import fetch
from tests.support.clusters import greedy_request
from tests.support.in_process import random_prompt, refused, until

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
NO_OUTSIDE_CALLS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
]
HOSTILE = """<img src=x onerror="window.hacked=1">/../?#&amp;'</script>"""

needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on the PATH")


@pytest.fixture
async def page():
    """Afterwards, no script has failed, the policy has refused nothing, and only one origin was called."""
    playwright = pytest.importorskip("playwright.async_api")
    playwright.expect.set_options(timeout=60_000)  # it only ends a hang
    faults, hosts = [], set()
    async with playwright.async_playwright() as driver:
        browser = await driver.chromium.launch(executable_path=CHROMIUM, args=NO_OUTSIDE_CALLS)
        page = await browser.new_page(viewport={"width": 1440, "height": 1000})
        page.set_default_timeout(60_000)
        page.on("pageerror", faults.append)
        page.on("console", lambda line: line.text.startswith("Failed to load") or faults.append(line.text))
        page.on("request", lambda request: hosts.add(request.url.split("/")[2]))
        yield page
        assert not await page.evaluate("window.hacked") and await page.locator("img").count() == 1
        await browser.close()
    assert not faults and len(hosts) == 1


def expect(locator):
    from playwright.async_api import expect

    return expect(locator)


async def confirm(page, button):
    await button.click()
    await page.click("#confirm-yes")


async def test_the_page_needs_no_key_and_its_data_does(lab):
    await lab.start_coordinator(admin_key="adm1n")

    async def get(path, **headers):
        return await asyncio.to_thread(fetch, lab.coordinator.url + path, **headers)

    status, headers, _ = await get("/")
    policy = headers["content-security-policy"]
    assert status == 200 and "default-src 'none'" in policy and "unsafe" not in policy
    assert (await get("/", **{"if-none-match": headers["etag"]}))[0] == 304
    assert (await get("/dashboard/main.js"))[1]["content-type"].startswith("text/javascript")
    for path in ("/dashboard/../routes.py", "/dashboard/..%2Froutes.py", "/dashboard/../admin/status"):
        assert (await get(path))[0] == 404
    for path in ("/metrics", "/admin/activity", "/admin/requests", "/admin/holders"):
        assert [(await get(path, authorization=f"Bearer {key}"))[0] for key in ("", "adm1n")] == [401, 200]


@needs_chromium
async def test_an_operator_watches_and_steers_a_keyed_cluster_with_hostile_names(lab, page):
    launcher = LabLauncher(lab, room=4)
    await lab.start_coordinator(api_key="ap1", admin_key="adm1n", provisioner=launcher)
    await lab.node("prompt")
    decode = await lab.node("decode", node_id=HOSTILE)
    prompts, decodes = page.locator("#prompt-pool"), page.locator("#decode-pool")

    await page.goto(lab.coordinator.url)
    await page.fill("#admin-key", "ap1")
    await page.keyboard.press("Enter")
    await expect(page.get_by_text("That key is wrong.")).to_be_visible()
    await page.goto(f"{lab.coordinator.url}/#admin-key=adm%31n")
    await expect(decodes).to_be_visible()
    assert page.url == f"{lab.coordinator.url}/"
    await expect(decodes.locator(".name")).to_have_text(HOSTILE)
    await expect(page.locator("#events")).to_contain_text(f"{HOSTILE} is ready")
    await expect(page.locator("#sentence")).to_have_text("The cluster is idle.")

    # The prompt box asks for its own key. The answer is then made hostile, as a model could make it.
    await page.fill("#prompt", HOSTILE)
    await page.fill("#max-tokens", "8")
    await page.click("#send")
    await page.fill("#api-key", "ap1")
    await page.click("#send")
    await expect(page.locator("#trial-note")).to_contain_text(f"prompt-0 → {HOSTILE}")

    async def force_answer(route):
        body = route.request.post_data_json | {"max_tokens": 200, "guided_choice": [HOSTILE]}
        await route.continue_(post_data=body)

    await page.route("**/v1/chat/completions", force_answer)
    await page.click("#send")
    await expect(page.locator("#answer")).to_have_text(HOSTILE)

    def generate(seed, **fields):
        request = greedy_request(random_prompt(64, seed), 4, **fields)
        return lab.inference.GenerateUnary(request, metadata=[("authorization", "Bearer ap1")])

    async def keep_busy():
        for seed in itertools.count(1):
            await generate(seed)
            await asyncio.sleep(0.2)

    traffic = asyncio.create_task(keep_busy())
    for phase in ("queue", "prefill", "transfer", "decode"):
        await expect(page.locator(f"#requests tr .key-{phase}").first).to_be_attached()
    await expect(page.locator("#flow .busy title")).to_contain_text(f"prompt-0 → {HOSTILE}: shm")
    await expect(page.locator(".chart .legend").first).to_contain_text(
        re.compile(r"p95 [\d.]+ m?s.*target 2 s")
    )
    await expect(page.locator(".plot > svg")).to_have_count(4)
    traffic.cancel()
    await decode.idle()

    gate = lab.gate(decode.runner, "launch")
    call = generate(0, request_id=HOSTILE)
    await expect(decodes.locator("[data-part=blocks]")).to_have_attribute("title", re.compile("^5 in use"))
    # By its id alone: an earlier request may still be shown as live, and has the same text as its node.
    row = page.locator("#requests tr", has=page.locator("[data-part=id]", has_text=HOSTILE))
    await confirm(page, row.get_by_role("button", name="Cancel"))
    await expect(page.locator("#toast")).to_have_text("The request is cancelled.")
    with refused(Reason.REQUEST_CANCELLED):
        await call
    gate.open()

    await page.get_by_role("button", name="Add a decode node").click()
    await until(lambda: launcher.running, "a node is started")
    await expect(decodes.locator("[data-state=ready]")).to_have_count(2)
    await confirm(page, decodes.locator(".node", has_text=HOSTILE).get_by_text("Switch to prompt"))
    await expect(prompts.locator(".name")).to_have_text(["prompt-0", HOSTILE])
    await confirm(page, prompts.locator(".node", has_text=HOSTILE).get_by_text("Drain"))
    await expect(page.locator("#events")).to_contain_text(f"{HOSTILE} has left")
    assert decode.engine.draining

    await (await lab.node("prompt", node_id="unlucky-and-last-by-name")).stop()
    await expect(prompts.locator("[data-part=summary]")).to_have_text("1 ready, 1 dead · 0 waiting")
    await expect(prompts.locator(".name")).to_have_text(["unlucky-and-last-by-name", "prompt-0"])

    await page.click("#theme")
    await expect(page.locator("body")).to_have_css("background-color", "rgb(14, 17, 22)")
    await page.set_viewport_size({"width": 390, "height": 800})
    await page.wait_for_function("() => document.documentElement.scrollWidth <= innerWidth")
    await lab.stop_coordinator()
    await expect(page.locator("#offline")).to_contain_text("does not answer")


@needs_chromium
async def test_the_page_stays_true_under_the_pointer_on_a_phone_and_through_an_outage(lab, page):
    await lab.start_coordinator(split="never")
    names = [f"kvrelay-production-us-east-1-decode-7f9c6b5d84-{end}" for end in ("abcde", "fghij")]
    node = await lab.node("decode", node_id=names[0])
    await page.goto(lab.coordinator.url)

    # A double click sends one request, and does not stop it.
    gate = lab.gate(node.runner, "launch")
    await page.fill("#prompt", "Hello")
    await page.fill("#max-tokens", "2")
    await page.dblclick("#send", delay=50)
    row = page.locator("#requests tr")
    await expect(row.locator("[data-part=state]")).to_have_text("prefill")
    await expect(page.locator("#trial-note")).to_have_text("Waiting for the first token.")

    # A row under the pointer learns its end, although newer requests have pushed it down the list.
    await row.hover()
    await expect(page.locator("#request-count")).to_contain_text("held")
    polls = asyncio.Event()

    async def delay(route):
        await polls.wait()
        await route.continue_()

    # However long the polls are held up, the page must not take that for an outage.
    await page.evaluate("() => { AbortSignal.timeout = () => new AbortController().signal; }")
    await page.route("**/admin/*", delay)
    gate.open()
    await expect(page.locator("#trial-note")).to_contain_text("first in")
    await asyncio.gather(*(lab.greedy(random_prompt(4, seed), 1) for seed in range(14)))
    await row.hover()  # the reply may have moved the table
    # The page records it, because the next poll may move the table from under the pointer again.
    await page.evaluate("""() => new MutationObserver(() => {
        const [row, ...others] = document.querySelectorAll("#requests tr");
        const hasButton = [...row.querySelectorAll("button")].some((each) => each.checkVisibility());
        const state = row.querySelector("[data-part=state]").textContent;
        if (!others.length && !hasButton && state === "finished") document.body.dataset.seen = "finished";
    }).observe(document.body, { subtree: true, childList: true, characterData: true })""")
    polls.set()
    await expect(page.locator("body")).to_have_attribute("data-seen", "finished")

    await page.mouse.move(0, 0)
    await page.set_viewport_size({"width": 360, "height": 740})
    gate = lab.gate(node.runner, "launch")
    call = lab.greedy(random_prompt(20, 0), 4)
    await gate.reached()
    await lab.node("decode", node_id=names[1])
    await expect(page.locator(".node .name")).to_have_text(names)
    await expect(row.first.locator(".phases")).to_contain_text(re.compile(r"prefill\s[\d.,]+\sm?s"))
    await expect(row.first.locator(".phases")).to_be_visible()
    await expect(row.first.get_by_role("button", name="Cancel")).to_be_visible()
    is_cut = (
        "each => each.getBoundingClientRect().right > innerWidth || each.scrollWidth > each.clientWidth + 1"
    )
    assert not await page.eval_on_selector_all(
        "html, .name, #requests td:not(.random), .state button", f"all => all.filter({is_cut}).length"
    )

    await row.first.hover()
    port = int(lab.coordinator.url.rpartition(":")[2])
    await page.route("**/admin/**", lambda route: route.abort())
    await expect(row.first.locator("[data-part=state]")).to_have_text("unknown")
    await lab.stop_coordinator()
    with refused(Reason.NOT_SERVING):
        await call
    await expect(page.locator("#sentence")).to_have_text("The state of the cluster is unknown.")
    await expect(page.locator("main button:enabled:visible")).to_have_count(0)
    await expect(page.locator(".chart .outage").first).to_be_attached()
    await asyncio.sleep(STALL_SECONDS)
    await lab.start_coordinator(port=port)
    await page.unroute("**/admin/**")
    await expect(page.locator("#events li", has_text="The coordinator has started")).to_have_count(2)
    await expect(page.locator("#requests").get_by_role("button")).to_have_count(0)
    await expect(page.locator("[data-key=generated_tokens]")).to_have_attribute(
        "d", re.compile("^M[^M]+M[^M]+$")
    )
    await expect(page.locator("#send")).to_be_enabled()


@needs_chromium
async def test_a_chart_labels_a_spike_and_keeps_its_scale_but_follows_a_lasting_rise(lab, page):
    await lab.start_coordinator()
    await page.goto(lab.coordinator.url)
    draw = """async (values) => {
      const { LineChart } = await import("./dashboard/line-chart.js");
      const box = document.body.appendChild(document.createElement("div"));
      box.className = "plot";
      const spec = { title: "", series: [{ key: "value", colour: "--text" }], format: String };
      const runs = [values.map((value, time) => ({ time, value }))];
      new LineChart(box, spec, () => {}).draw({ runs, outages: [], from: 0, to: values.length });
      const texts = (selector) => [...box.querySelectorAll(selector)].map((each) => each.textContent);
      const lines = box.querySelector(".series").getAttribute("d").split("M").length - 1;
      return [texts(".value").at(-1), texts(".peak"), lines];
    }"""
    calm = [10] * 50
    assert await page.evaluate(draw, [*calm, *[900] * 5, *calm]) == ["10", ["▲ 900"], 1]
    assert await page.evaluate(draw, [*calm, *[1000] * 30, *calm]) == ["1000", [], 1]
    assert await page.evaluate(draw, [*calm, 1000]) == ["1000", [], 1]
    assert await page.evaluate(draw, [*calm, None, 10, None, *calm]) == ["10", [], 3]


@needs_chromium
async def test_teams_are_shown_with_their_usage(lab, page):
    teams = {"search": {"keys": key_hash("k"), "weight": 3, "requests_per_minute": 600}, "idle": {}}
    await lab.start_coordinator(tenants={"teams": teams}, admin_key="adm1n")
    await lab.node("decode")
    await page.goto(f"{lab.coordinator.url}/#admin-key=adm1n")
    row = page.locator("#team-rows tr", has_text="search")
    await expect(row).to_contain_text("600 requests/min")
    request = greedy_request(random_prompt(40, 0), 7)
    await lab.inference.GenerateUnary(request, metadata=[("authorization", "Bearer k")])
    await expect(row.locator("[data-part=generated_tokens]")).to_have_text("7")
    await expect(page.locator("#requests")).to_contain_text("search: decode-0")
