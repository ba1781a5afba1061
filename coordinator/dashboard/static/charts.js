// The live charts. A legend shows the newest values, or those under the pointer.

import { byId, element, setText } from "./dom.js";
import { clock, count, duration } from "./format.js";
import { LineChart } from "./line-chart.js";

const SHORTEST_SECONDS = 60;
const LONGEST_SECONDS = 900;
const line = (key, label, colour) => ({ key, label, colour });
const CHARTS = [
  {
    title: "Time to first token",
    format: duration,
    target: "ttft",
    series: [line("ttft_p95", "p95", "--prompt"), line("ttft_p50", "p50", "--queue")],
  },
  {
    title: "Time between tokens",
    format: duration,
    target: "itl",
    series: [line("itl_p95", "p95", "--decode"), line("itl_p50", "p50", "--queue")],
  },
  {
    title: "Tokens a second",
    format: count,
    series: [line("prefill_tokens", "prefill", "--prompt"), line("generated_tokens", "generated", "--decode")],
  },
  {
    title: "Waiting in the queues",
    format: count,
    series: [
      line("prompt_waiting", "prompt", "--prompt"),
      line("decode_waiting", "decode", "--decode"),
      line("coordinator_waiting", "coordinator", "--prepare"),
    ],
  },
];

export class Charts {
  points = [];
  charts = CHARTS.map((spec) => new Chart(spec, (time) => this.#point(time)));

  constructor() {
    document.addEventListener("pointerdown", (event) => event.target.closest(".plot") || this.#point(undefined));
  }

  get newest() {
    return this.points.at(-1)?.time ?? 0;
  }

  update({ points, time, targets, longest_gap: longestGap }) {
    Object.assign(this, { targets, longestGap, heard: { time, at: Date.now() } });
    this.points = [...this.points, ...points].filter((point) => point.time <= time);
    this.#draw(time);
  }

  /** Time goes on while the coordinator does not answer. */
  showOffline() {
    if (this.heard) this.#draw(this.heard.time + (Date.now() - this.heard.at) / 1000, true);
  }

  #draw(now, isOffline = false) {
    this.points = this.points.filter((point) => point.time > now - LONGEST_SECONDS);
    const [runs, outages] = [[], []];
    const addOutage = (from, to, cause) => {
      const last = outages.at(-1);
      if (last?.to === from && last.cause === cause) last.to = to;
      else outages.push({ from, to, cause });
    };
    this.points.forEach((point, place) => {
      const before = this.points[place - 1];
      const isGap = before && point.time - before.time > this.longestGap;
      if (isGap) addOutage(before.time, point.time, "outage");
      else if (before && !point.serving) addOutage(before.time, point.time, "not serving");
      if (isGap || !before) runs.push([]);
      runs.at(-1).push(point);
    });
    if (isOffline) addOutage(this.newest, now, "outage");
    const from = Math.min(this.points[0]?.time ?? now, now - SHORTEST_SECONDS);
    Object.assign(this, { outages, isOffline });
    for (const chart of this.charts) chart.draw({ runs, outages, from, to: now }, this.targets);
    this.#point(this.pointedAt);
  }

  #point(time) {
    this.pointedAt = time;
    let [point, when] = [this.isOffline ? undefined : this.points.at(-1), ""];
    if (time !== undefined) {
      const outage = this.outages.find(({ from, to }) => from < time && time <= to);
      const distance = (each) => Math.abs(each.time - time);
      point = this.points.filter((each) => distance(each) < 1).sort((a, b) => distance(a) - distance(b))[0];
      when = [outage?.cause, clock(point?.time ?? time)].filter(Boolean).join(" · ");
    }
    for (const chart of this.charts) chart.showValues(point, when, time);
  }
}

class Chart {
  constructor(spec, onPoint) {
    this.spec = spec;
    const [card, head, legend] = [element("div", "card chart"), element("header", "head"), element("ul", "legend")];
    const box = element("div", "plot");
    this.when = element("span", "muted clip");
    head.append(element("h2", "", spec.title), this.when);
    this.values = spec.series.map(({ label, colour }) => {
      const item = legend.appendChild(element("li", "", `${label} `));
      item.style.setProperty("--key", `var(${colour})`);
      return item.appendChild(element("b"));
    });
    if (spec.target) this.targetLabel = legend.appendChild(element("li", "target"));
    card.append(head, legend, box);
    byId("charts").append(card);
    this.plot = new LineChart(box, spec, onPoint);
  }

  draw(data, targets) {
    this.target = targets[this.spec.target];
    if (this.target) setText(this.targetLabel, `target ${this.spec.format(this.target)}`);
    this.plot.draw({ ...data, target: this.target });
  }

  showValues(point, when, time) {
    setText(this.when, when);
    this.plot.showCursor(time);
    this.values.forEach((box, place) => {
      const value = point?.[this.spec.series[place].key];
      setText(box, this.spec.format(value));
      box.parentElement.classList.toggle("missed", value > this.target);
    });
  }
}
