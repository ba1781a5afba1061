// Live and recent requests, each as a timeline of its phases on one shared scale.

import { cancel } from "./controls.js";
import { KeyedList, byId, element, fromTemplate, partsOf, setText } from "./dom.js";
import { count, duration } from "./format.js";

const ROWS = 12;
const ENDED_ROWS_KEPT = 6;
// As many as the coordinator remembers.
const MOST_ENDED = 100;
const SHORT_NAME = 12;
const NOT_ERRORS = ["finished", "cancelled"];

export class Requests {
  shown = [];

  constructor() {
    this.list = new KeyedList(byId("requests"), (request) => request.handle, () => this.#makeRow());
    byId("zoom").onchange = () => this.#draw();
  }

  /** How many to ask for. A row that is held may have left the newest few. */
  get wanted() {
    return isHeld() && this.shown.some((request) => !request.hasEnded) ? MOST_ENDED : ROWS;
  }

  update({ live, recent, live_count: liveCount }, targets) {
    const ended = recent.map((request) => ({ ...request, hasEnded: true }));
    const shownLive = live.slice(0, ROWS - Math.min(recent.length, ENDED_ROWS_KEPT));
    const more = shownLive.length < liveCount ? `, the oldest ${shownLive.length} shown` : "";
    setText(byId("request-count"), `${liveCount} live${isHeld() ? " · order held under the pointer" : more}`);
    if (isHeld()) {
      const latest = new Map([...live, ...ended].map((each) => [each.handle, each]));
      // The live rows are the oldest, so one that is no longer listed has ended, though nobody knows how.
      const unlisted = (each) => (each.hasEnded ? each : { ...each, state: "ended", hasEnded: true, isStale: true });
      this.shown = this.shown.map((each) => latest.get(each.handle) ?? unlisted(each));
    } else {
      this.shown = [...shownLive, ...ended].slice(0, ROWS);
    }
    this.ttftTarget = targets.ttft;
    this.#draw();
  }

  showOffline() {
    this.shown = this.shown.map((each) => (each.hasEnded ? each : { ...each, state: "unknown", isStale: true }));
    setText(byId("request-count"), "");
    this.#draw();
  }

  #draw() {
    const lengths = this.shown.map((request) => phasesOf(request).reduce((sum, each) => sum + each.duration_ms, 0));
    this.longestMs = Math.max(1, ...lengths);
    setText(byId("axis-end"), this.shown.length ? duration(this.longestMs / 1000) : "");
    byId("no-requests").hidden = this.shown.length > 0;
    const hasLongNames = this.shown.some((request) => nodesOf(request).some((name) => name.length > SHORT_NAME));
    byId("requests").parentElement.classList.toggle("long-names", hasLongNames);
    this.list.update(this.shown);
  }

  #makeRow() {
    const root = fromTemplate("request-template").firstElementChild;
    const parts = partsOf(root);
    const update = (request) => {
      const { request_id: id, route, state, hasEnded, isStale } = request;
      const ttft = request.ttft_ms == null ? null : request.ttft_ms / 1000;
      const attempts = route.attempts > 1 ? ` (try ${route.attempts})` : "";
      setText(parts.id, id);
      // A random id is known by its start. A client's own may differ anywhere, so it is shown whole.
      parts.id.parentElement.classList.toggle("random", /^[0-9a-f]{32}$/.test(id));
      const team = request.team === "default" ? "" : `${request.team}: `;
      setText(parts.nodes, team + nodesOf(request).join(" → ") + attempts);
      parts.id.title = request.trace_id ? `${id}\ntrace ${request.trace_id}` : id;
      parts.nodes.title = `${parts.nodes.textContent}\n${route.reason}`;
      setText(parts.tokens, `${count(request.prompt_tokens)} / ${count(isStale ? null : request.generated_tokens)}`);
      setText(parts.ttft, duration(ttft));
      parts.ttft.classList.toggle("missed", ttft > this.ttftTarget);
      setText(parts.total, duration(isStale ? null : request.age_ms / 1000));
      setText(parts.state, state.replaceAll("_", " "));
      parts.state.className = isStale || NOT_ERRORS.includes(state) ? "ended" : hasEnded ? "failed" : "";
      parts.cancel.hidden = Boolean(hasEnded || isStale);
      parts.cancel.onclick = () => cancel(request);
      setText(parts.phases, phaseTimes(request));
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

// Rows hold still under the pointer, or one could not be read or cancelled.
const isHeld = () => matchMedia("(hover: hover)").matches && byId("requests").matches(":hover");

function phaseTimes({ phases }) {
  const times = new Map();
  for (const phase of phases) times.set(phase.name, (times.get(phase.name) ?? 0) + phase.duration_ms);
  // With no-break spaces, so that a line never ends between a name and its time.
  return [...times].map(([name, ms]) => `${name} ${duration(ms / 1000)}`.replaceAll(" ", "\u00a0")).join(" · ");
}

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
