// The links between the pools. A link is as wide as the KV that it carries.

import { KeyedList, byId, setText, svgElement } from "./dom.js";
import { byteRate } from "./format.js";

// Beyond this many, idle links would only be a tangle.
const MOST_IDLE_LINKS = 36;
const MOST_LINKS = 96;

export class Flow {
  links = [];

  constructor(prompts, decodes) {
    Object.assign(this, { prompts, decodes });
    this.list = new KeyedList(byId("flow"), keyOf, makeLink);
    new ResizeObserver(() => this.#draw()).observe(byId("flow").parentElement);
    for (const pool of [prompts, decodes]) pool.parts.nodes.addEventListener("scroll", () => this.#draw());
  }

  update(status, activity) {
    const rates = new Map(activity.links.map((link) => [keyOf(link), link.bytes_per_second]));
    const links = status.nodes.flatMap((node) =>
      Object.entries(node.links).map(([source, transport]) => ({
        source,
        reader: node.id,
        transport,
        broken: transport.startsWith("failed"),
        rate: rates.get(keyOf({ source, reader: node.id })) ?? 0,
      })),
    );
    const transports = new Set(links.filter((link) => !link.broken).map((link) => link.transport));
    setText(byId("flow-rate"), byteRate(activity.recent.kv_bytes));
    setText(byId("flow-how"), transports.size ? `of KV, over ${[...transports].join(", ")}` : "of KV");
    const isDrawn = (link) => link.rate || link.broken || links.length <= MOST_IDLE_LINKS;
    this.links = links.filter(isDrawn).sort((one, other) => other.broken - one.broken).slice(0, MOST_LINKS);
    this.#draw();
  }

  #draw() {
    const box = byId("flow").getBoundingClientRect();
    const busiest = Math.max(1, ...this.links.map((link) => link.rate));
    const widest = this.links.length > MOST_IDLE_LINKS / 3 ? 8 : 16;
    const placed = this.links.map((link) => ({
      ...link,
      from: this.prompts.heightOf(link.source) - box.top,
      to: this.decodes.heightOf(link.reader) - box.top,
      length: box.width,
      width: link.rate ? 4 + (widest * link.rate) / busiest : 1.5,
    }));
    this.list.update(placed.filter((link) => Number.isFinite(link.from + link.to)));
  }
}

const keyOf = (link) => JSON.stringify([link.source, link.reader]);

function makeLink() {
  const [root, title, pipe, bytes] = ["g", "title", "path", "path"].map((tag) => svgElement(tag));
  pipe.classList.add("pipe");
  bytes.classList.add("bytes");
  root.append(title, pipe, bytes);
  const update = ({ source, reader, transport, rate, broken, from, to, length, width }) => {
    const curve = `M0 ${from} C${length / 2} ${from} ${length / 2} ${to} ${length} ${to}`;
    pipe.setAttribute("d", curve);
    bytes.setAttribute("d", curve);
    pipe.setAttribute("stroke-width", broken ? 1.5 : width);
    root.setAttribute("class", broken ? "broken" : rate ? "busy" : "");
    setText(title, `${source} → ${reader}: ${transport}, ${byteRate(rate)}`);
  };
  return { root, update };
}
