// A line chart over time, in SVG. It draws what it is given, and never joins points across a gap.

import { svgElement } from "./dom.js";
import { clock } from "./format.js";

const MARGIN = { left: 50, right: 4, top: 16, bottom: 22 };
const TIME_STEPS = [15, 30, 60, 120, 300, 600];
const TIME_LABEL_PX = 76;
const PEAK_LABEL_PX = 60;
const LETTER_PX = 6.5;
// A spike is at most this many points, or this share of them, at over this many times the rest.
const SPIKE = { points: 12, share: 0.05, factor: 3 };
// The newest values always fit, so that a rise shows as it happens.
const FRESH_SECONDS = 10;

export class LineChart {
  /** `series` are `{key, colour}`. `onPoint` is given the time under the pointer, or undefined. */
  constructor(box, { title, series, format }, onPoint) {
    Object.assign(this, { box, series, format });
    this.svg = box.appendChild(svgElement("svg", { role: "img", "aria-label": title }));
    this.cursor = svgElement("line", { class: "cursor", visibility: "hidden" });
    box.onpointermove = box.onpointerdown = (event) =>
      onPoint(this.timeAt?.(event.clientX - box.getBoundingClientRect().left));
    // A finger leaves as soon as it is lifted, so its reading stays until the next touch.
    box.onpointerleave = (event) => event.pointerType === "touch" || onPoint(undefined);
    new ResizeObserver(() => this.data && this.draw(this.data)).observe(box);
  }

  /** `runs` are lists of points with no gap in them, and `outages` are `{from, to, cause}`. */
  draw(data) {
    const { runs, outages, from, to, target } = (this.data = data);
    const [left, top] = [MARGIN.left, MARGIN.top];
    const [right, bottom] = [this.box.clientWidth - MARGIN.right, this.box.clientHeight - MARGIN.bottom];
    if (right <= left) return;
    const highs = runs.flat().map((point) => ({
      time: point.time,
      value: Math.max(...this.series.map(({ key }) => point[key] ?? 0)),
    }));
    const ceiling = 1.1 * (axisLimit(highs, target ?? 0, to) || 1);
    const x = (this.x = (time) => left + ((right - left) * (Math.max(time, from) - from)) / (to - from));
    const y = (value) => bottom - ((bottom - top) * Math.min(value, 100 * ceiling)) / ceiling;
    this.timeAt = (pixel) => from + (to - from) * Math.max(0, Math.min(1, (pixel - left) / (right - left)));

    const shapes = [];
    const add = (...description) => shapes.push(svgElement(...description));
    const level = (name, value) => add("line", { class: name, x1: left, x2: right, y1: y(value), y2: y(value) });
    for (const value of multiples(roundStep(ceiling / 4), 0, ceiling)) {
      level("grid", value);
      add("text", { class: "value", x: left - 6, y: y(value) + 4 }, value ? this.format(value) : "0");
    }
    const step = TIME_STEPS.find((seconds) => x(from + seconds) - left >= TIME_LABEL_PX) ?? TIME_STEPS.at(-1);
    for (const time of multiples(step, from, to).filter((time) => x(time) < right - TIME_LABEL_PX / 3)) {
      add("text", { x: x(time), y: bottom + 16 }, clock(time).slice(0, step < 60 ? 8 : 5));
    }
    for (const outage of outages) {
      const [start, width] = [x(outage.from), Math.max(2, x(outage.to) - x(outage.from))];
      add("rect", { class: "outage", x: start, y: top, width, height: bottom - top });
      if (width < LETTER_PX * outage.cause.length) continue;
      add("text", { class: "alarm", x: start + width / 2, y: top + 32 }, outage.cause);
    }
    // An inner <svg> clips, so a spike leaves the plot and does not look like a plateau.
    const [width, height] = [this.box.clientWidth, this.box.clientHeight];
    const lines = svgElement("svg", { y: top, width, height, viewBox: `0 ${top} ${width} ${height}` });
    for (const { key, colour } of this.series.toReversed()) {
      const d = runs.map((run) => pathOf(run, key, x, y)).join("");
      lines.appendChild(svgElement("path", { class: "series", "data-key": key, d })).style.stroke = `var(${colour})`;
    }
    shapes.push(lines);
    if (target) level("target", target);
    for (const peak of peaksOver(highs, ceiling, x)) {
      const middle = Math.min(x(peak.time), right - PEAK_LABEL_PX / 2);
      add("text", { class: "peak", x: middle, y: top - 4 }, `▲ ${this.format(peak.value)}`);
    }
    this.cursor.setAttribute("y1", top);
    this.cursor.setAttribute("y2", bottom);
    this.svg.replaceChildren(...shapes, this.cursor);
  }

  showCursor(time) {
    const isShown = time !== undefined && this.x;
    this.cursor.setAttribute("visibility", isShown ? "visible" : "hidden");
    if (isShown) this.cursor.setAttribute("transform", `translate(${this.x(time)})`);
  }
}

/** The highest value that the axis must reach. Spikes lie above it, and get a label instead. */
function axisLimit(highs, target, now) {
  const values = highs.map(({ value }) => value).filter(Boolean).sort((one, other) => other - one);
  const spared = Math.min(Math.max(SPIKE.points, SPIKE.share * values.length), 0.6 * values.length);
  const usual = Math.max(target, values[Math.floor(spared)] ?? 0);
  const fitting = highs.filter(({ time, value }) => value <= SPIKE.factor * usual || time > now - FRESH_SECONDS);
  return Math.max(target, ...fitting.map(({ value }) => value));
}

/** Of those whose labels would overlap, only the highest. */
function peaksOver(highs, ceiling, x) {
  const peaks = [];
  for (const high of highs.filter(({ value }) => value > ceiling).sort((one, other) => other.value - one.value)) {
    if (peaks.every((peak) => Math.abs(x(peak.time) - x(high.time)) >= PEAK_LABEL_PX)) peaks.push(high);
  }
  return peaks;
}

/** A missing value breaks the line. "h0" makes a point that stands alone show as a dot. */
function pathOf(run, key, x, y) {
  const steps = run.map((point, place) => {
    if (point[key] == null) return "";
    const at = `${x(point.time).toFixed(1)} ${y(point[key]).toFixed(1)}`;
    return run[place - 1]?.[key] == null ? `M${at}h0` : `L${at}`;
  });
  return steps.join("");
}

function roundStep(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= least);
}

function multiples(step, from, to) {
  const first = Math.ceil(from / step);
  return Array.from({ length: Math.floor(to / step) - first + 1 }, (_, place) => (first + place) * step);
}
