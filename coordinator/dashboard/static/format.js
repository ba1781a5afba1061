// Numbers as people read them.

const NOTHING = "–";
const short = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const tenths = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });
const oneDigit = new Intl.NumberFormat("en", { maximumSignificantDigits: 1 });
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export function duration(seconds) {
  if (seconds == null) return NOTHING;
  return seconds >= 0.9995 ? `${short.format(seconds)} s` : `${count(seconds * 1000)} ms`;
}

export function count(number) {
  if (number == null) return NOTHING;
  if (number < 0.1) return oneDigit.format(number);
  return (number >= 1e5 ? compact : number >= 10 ? whole : tenths).format(number);
}

/** It never rounds a few to none, or most to all. */
export function percent(share) {
  if (share == null) return NOTHING;
  if (share > 0 && share < 0.01) return "<1%";
  return share > 0.99 && share < 1 ? ">99%" : `${whole.format(share * 100)}%`;
}

export function byteRate(bytes) {
  const power = Math.max(0, Math.min(4, Math.floor(Math.log10(bytes || 1) / 3)));
  return `${short.format(bytes / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}/s`;
}

export const clock = (seconds) => new Date(seconds * 1000).toLocaleTimeString("en-GB");

export const plural = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;
