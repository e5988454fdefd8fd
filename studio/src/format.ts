import type { Asker, Counted, Row, Usage } from "./types";

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
const UNITS = [
  { unit: "d", size: 86_400, from: 2 * 86_400 },
  { unit: "h", size: 3600, from: 2 * 3600 },
  { unit: "min", size: 60, from: 60 },
];

export const number = (value: number) => value.toLocaleString("en");
export const plural = (count: number, one: string, many = `${one}s`) =>
  `${number(count)} ${count === 1 ? one : many}`;

export function duration(seconds: number): string {
  const large = UNITS.find(({ from }) => seconds >= from);
  if (large) return `${number(Math.round(seconds / large.size))} ${large.unit}`;
  if (seconds >= 1) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  return seconds < 0.001 ? "<1 ms" : `${Math.round(seconds * 1000)} ms`;
}

export function relative(moment: string): string {
  const ahead = (Date.parse(moment) - Date.now()) / 1000;
  if (ahead <= 0 && ahead > -10) return "just now";
  const span = Math.abs(ahead) < 10 ? `${Math.ceil(ahead)} s` : duration(Math.abs(ahead));
  return ahead > 0 ? `in ${span}` : `${span} ago`;
}

export const dollars = (cost: number) =>
  +cost === 0 ? "$0" : cost < 0.0001 ? "<$0.0001" : `$${cost.toFixed(cost < 1 ? 4 : 2)}`;

export const tokens = (usage: Usage) => `${compact.format(usage.input + usage.output)} tok`;

export const spent = (usage: Usage) =>
  usage.cost === null ? tokens(usage) : `${tokens(usage)} · ${dollars(usage.cost)}`;

export const nodeName = (name: string) => name.replace(/^__(start|end)__$/, "$1");

export const nodeNames = (names: string[]) => [...new Set(names)].map(nodeName).join(", ");

/** The nodes that lead to a namespace, whose other parts are task ids and the numbers of calls. */
export const nodesOf = (ns: string) =>
  ns
    .split("|")
    .filter((part, n) => (n ? !/^[\d.]*$/.test(part) : part))
    .map((part) => part.split(":")[0]!);

export const counted = (names: Counted) =>
  names.map(([name, count]) => nodeName(name) + (count > 1 ? ` ×${number(count)}` : "")).join(", ");

export function titleOf(row: Row): string {
  if (row.source === "update") return row.nodes.length ? `Edit as ${counted(row.nodes)}` : "Edit";
  if (row.source === "loop" || row.source === "open") return counted(row.nodes) || "Command";
  return { input: "Input", fork: "Fork", damaged: "Damaged record" }[row.source];
}

export const graphOf = (thread: Asker) => thread.graph_id ?? thread.graph;

/** A UUID is known by its start. Any other id was chosen by someone, and stays whole. */
export const shortId = (id: string) => id.replace(/^([\da-f]{8})-[\da-f-]{27}(-\d+)?$/, "$1$2");
