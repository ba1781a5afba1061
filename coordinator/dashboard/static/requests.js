// Live and recent requests, each as a timeline of its phases on one shared scale.

import { cancel } from "./controls.js";
import { KeyedList, byId, element, fromTemplate, partsOf, setText } from "./dom.js";
import { count, duration } from "./format.js";

export const ROWS = 12;
const ENDED_ROWS_KEPT = 6;

export class Requests {
  constructor() {
    this.list = new KeyedList(byId("requests"), keyOf, () => this.#makeRow());
    byId("zoom").onchange = () => this.#draw();
  }

  update({ live, recent, live_count: liveCount }, targets) {
    const shownLive = live.slice(0, ROWS - Math.min(recent.length, ENDED_ROWS_KEPT));
    // Rows hold still under the pointer, or one could not be read or cancelled.
    const isHeld = matchMedia("(hover: hover)").matches && byId("requests").matches(":hover");
    const more = shownLive.length < liveCount ? `, the oldest ${shownLive.length} shown` : "";
    setText(byId("request-count"), `${liveCount} live${isHeld ? " · order held under the pointer" : more}`);
    const marked = (requests, isLive) => requests.map((request) => ({ ...request, isLive }));
    if (isHeld) {
      const latest = new Map([...marked(live, true), ...marked(recent, false)].map((each) => [keyOf(each), each]));
      this.shown = this.shown.map((each) => latest.get(keyOf(each)) ?? each);
    } else {
      this.shown = [...marked(shownLive, true), ...marked(recent, false)].slice(0, ROWS);
    }
    this.ttftTarget = targets.ttft;
    this.#draw();
  }

  #draw() {
    const lengths = this.shown.map((request) => phasesOf(request).reduce((sum, each) => sum + each.duration_ms, 0));
    this.longestMs = Math.max(1, ...lengths);
    setText(byId("axis-end"), this.shown.length ? duration(this.longestMs / 1000) : "");
    byId("no-requests").hidden = this.shown.length > 0;
    this.list.update(this.shown);
  }

  #makeRow() {
    const root = fromTemplate("request-template").firstElementChild;
    const parts = partsOf(root);
    const update = (request) => {
      const { request_id: id, route, state, isLive } = request;
      const ttft = request.ttft_ms == null ? null : request.ttft_ms / 1000;
      const attempts = route.attempts > 1 ? ` (try ${route.attempts})` : "";
      setText(parts.id, id);
      setText(parts.nodes, nodesOf(request).join(" → ") + attempts);
      parts.id.title = request.trace_id ? `${id}\ntrace ${request.trace_id}` : id;
      parts.nodes.title = `${parts.nodes.textContent}\n${route.reason}`;
      setText(parts.tokens, `${count(request.prompt_tokens)} / ${count(request.generated_tokens)}`);
      setText(parts.ttft, duration(ttft));
      parts.ttft.classList.toggle("missed", ttft > this.ttftTarget);
      setText(parts.total, duration(request.age_ms / 1000));
      setText(parts.state, state.replaceAll("_", " "));
      parts.state.className = isLive ? "" : ["finished", "cancelled"].includes(state) ? "ended" : "failed";
      parts.cancel.hidden = !isLive;
      parts.cancel.onclick = () => cancel(id);
      parts.timeline.title = request.phases.map(describePhase).join("\n");
      parts.timeline.replaceChildren(...phasesOf(request).map((phase) => this.#bar(phase)));
    };
    return { root, update };
  }

  #bar(phase) {
    const bar = element("span", `key-${phase.name}`);
    bar.style.width = `${(100 * phase.duration_ms) / this.longestMs}%`;
    return bar;
  }
}

// An id may be used again once its request has ended. The first phase's length tells the two apart.
const keyOf = (request) => JSON.stringify([request.request_id, request.prompt_index, request.phases[0].duration_ms]);

function phasesOf({ phases }) {
  const decoding = phases.findIndex((phase) => phase.name === "decode");
  return byId("zoom").value === "start" && decoding >= 0 ? phases.slice(0, decoding) : phases;
}

function nodesOf({ phases }) {
  const worked = phases.filter((phase) => phase.name !== "queue" || phase === phases.at(-1));
  return [...new Set(worked.map((phase) => phase.node).filter(Boolean))];
}

const describePhase = (phase) =>
  `${phase.name} on ${phase.node || "the coordinator"}: ${duration(phase.duration_ms / 1000)}`;
