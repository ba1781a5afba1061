// The live charts. The legend shows the newest values, or those under the pointer.

import { byId, element, setText } from "./dom.js";
import { clock, count, duration } from "./format.js";

const SHORTEST_SECONDS = 60;
const LONGEST_SECONDS = 900;
const HALF_LABEL_PX = 22;
const CHARTS = [
  {
    title: "Time to first token",
    format: duration,
    target: "ttft",
    series: [["ttft_p95", "p95", "--prompt"], ["ttft_p50", "p50", "--queue"]],
  },
  {
    title: "Time between tokens",
    format: duration,
    target: "itl",
    series: [["itl_p95", "p95", "--decode"], ["itl_p50", "p50", "--queue"]],
  },
  {
    title: "Tokens a second",
    format: count,
    series: [["prefill_tokens", "prefill", "--prompt"], ["generated_tokens", "generated", "--decode"]],
  },
  {
    title: "Waiting in the queues",
    format: count,
    series: [["prompt_waiting", "prompt", "--prompt"], ["decode_waiting", "decode", "--decode"]],
  },
];

export class Charts {
  points = [];
  charts = CHARTS.map((spec) => new Chart(spec));

  get newest() {
    return this.points.at(-1)?.time ?? 0;
  }

  update({ points, time, targets }) {
    const isKept = (point) => point.time > time - LONGEST_SECONDS && point.time <= time;
    this.points = [...this.points, ...points].filter(isKept);
    for (const chart of this.charts) chart.update(this.points, time, targets);
  }

  /** A canvas does not follow the theme by itself. */
  repaint() {
    for (const chart of this.charts) chart.plot?.redraw(true, true);
  }
}

class Chart {
  constructor(spec) {
    this.spec = spec;
    const [card, head, legend] = [element("div", "card chart"), element("header", "head"), element("ul", "legend")];
    this.box = element("div", "plot");
    this.when = element("span", "muted");
    head.append(element("h2", "grow", spec.title), this.when);
    this.values = spec.series.map(([, label, colour]) => {
      const item = legend.appendChild(element("li", "", `${label} `));
      item.style.setProperty("--key", `var(${colour})`);
      return item.appendChild(element("b"));
    });
    if (spec.target) this.targetLabel = legend.appendChild(element("li", "target"));
    card.append(head, legend, this.box);
    byId("charts").append(card);
  }

  update(points, now, targets) {
    const { spec } = this;
    this.target = targets[spec.target];
    this.span = [Math.min(points[0]?.time ?? now, now - SHORTEST_SECONDS), points.at(-1)?.time ?? now];
    if (this.target) setText(this.targetLabel, `target ${spec.format(this.target)}`);
    this.data = ["time", ...spec.series.map(([key]) => key)].map((key) => points.map((point) => point[key]));
    this.plot ??= this.#makePlot();
    this.plot.setData(this.data);
    this.#showValues(this.plot.cursor.idx);
  }

  #showValues(pointed) {
    const index = pointed ?? this.data[0].length - 1;
    setText(this.when, pointed == null ? "" : clock(this.data[0][index]));
    this.values.forEach((box, series) => {
      const value = this.data[series + 1][index];
      setText(box, this.spec.format(value));
      box.parentElement.classList.toggle("missed", value > this.target);
    });
  }

  #makePlot() {
    const { spec, box } = this;
    const font = `11px ${getComputedStyle(box).fontFamily}`;
    const axis = { stroke: () => colourOf("--muted"), font, ticks: { show: false } };
    const size = () => ({ width: box.clientWidth, height: box.clientHeight });
    const fits = (plot, tick) => plot.valToPos(tick, "x") < plot.bbox.width / devicePixelRatio - HALF_LABEL_PX;
    const times = (plot, ticks, _, __, step) =>
      ticks.map((tick) => (fits(plot, tick) ? clock(tick).slice(0, step < 60 ? 8 : 5) : null));
    const options = {
      ...size(),
      padding: [10, 4, 0, 0],
      legend: { show: false },
      cursor: { y: false, drag: { x: false }, sync: { key: "charts" } },
      scales: {
        x: { range: () => this.span },
        y: { range: (_, __, most) => [0, Math.max(most ?? 0, this.target ?? 2) * 1.12] },
      },
      axes: [
        { ...axis, size: 24, space: 80, grid: { show: false }, values: times },
        {
          ...axis,
          size: 50,
          space: 28,
          grid: { stroke: () => colourOf("--line"), width: 1 },
          values: (_, ticks) => ticks.map((tick) => (tick ? spec.format(tick) : "0")),
        },
      ],
      series: [
        {},
        ...spec.series.map(([, , colour]) => ({
          stroke: () => colourOf(colour),
          fill: () => colourOf(colour).replace("rgb(", "rgba(").replace(")", ", 0.09)"),
          width: 1.75,
          points: { show: false },
        })),
      ],
      hooks: { draw: [(plot) => this.#drawTarget(plot)], setCursor: [(plot) => this.#showValues(plot.cursor.idx)] },
    };
    new ResizeObserver(() => box.clientWidth && this.plot.setSize(size())).observe(box);
    return new uPlot(options, this.data, box);
  }

  #drawTarget(plot) {
    if (!this.target) return;
    const { ctx, bbox } = plot;
    const y = plot.valToPos(this.target, "y", true);
    ctx.save();
    Object.assign(ctx, { strokeStyle: colourOf("--bad"), lineWidth: 1.25 * devicePixelRatio });
    ctx.setLineDash([3 * devicePixelRatio, 3 * devicePixelRatio]);
    ctx.beginPath();
    ctx.moveTo(bbox.left, y);
    ctx.lineTo(bbox.left + bbox.width, y);
    ctx.stroke();
    ctx.restore();
  }
}

// A variable's own value still has both themes in it, so it is resolved on an element.
const swatch = document.body.appendChild(Object.assign(element("span"), { hidden: true }));

function colourOf(variable) {
  swatch.style.color = `var(${variable})`;
  return getComputedStyle(swatch).color;
}
