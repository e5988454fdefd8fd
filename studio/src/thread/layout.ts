// Where a graph's nodes and edges go.
import dagre from "@dagrejs/dagre";
import { nodeName, nodesOf } from "../format";
import { clip } from "../json";
import type { Drawing } from "../types";

const START = "__start__";
export const END = "__end__";

export const isTerminal = (id: string) => id === START || id === END;
export const labelOf = (id: string) => clip(nodeName(id), 26);

interface Point {
  x: number;
  y: number;
}

export interface Box extends Point {
  width: number;
  height: number;
}

/** The part of a drawing with opened subgraphs that is at `ns`, with its own subgraphs closed. */
export function within(drawing: Drawing, ns: string): Drawing | undefined {
  if (!ns) return drawing;
  const prefix = `${nodesOf(ns).join(":")}:`;
  const inner = (id: string, outside: string) =>
    id.startsWith(prefix) ? id.slice(prefix.length).split(":")[0]! : outside;
  const edges = drawing.edges.flatMap((edge) => {
    const [source, target] = [inner(edge.source, START), inner(edge.target, END)];
    const isOutside = !edge.source.startsWith(prefix) && !edge.target.startsWith(prefix);
    const isInNode = source === target && edge.source !== edge.target;
    return isOutside || isInNode ? [] : [{ ...edge, source, target }];
  });
  return edges.length ? { nodes: [], edges } : undefined;
}

export function layOut(nodes: string[], edges: Drawing["edges"]) {
  const graph = new dagre.graphlib.Graph();
  graph.setGraph({ nodesep: 24, ranksep: 38, edgesep: 16, marginx: 16, marginy: 16 });
  // By number, since a node may be called anything, "constructor" included.
  const key = (id: string) => `n${nodes.indexOf(id)}`;
  for (const id of nodes) {
    const width = Math.max(labelOf(id).length * 7.3 + 28, 76);
    graph.setNode(key(id), isTerminal(id) ? { width: 56, height: 22 } : { width, height: 32 });
  }
  for (const { source, target } of edges) graph.setEdge(key(source), key(target), {});
  dagre.layout(graph);
  const { width, height } = graph.graph() as { width: number; height: number };
  return {
    width,
    height,
    boxes: nodes.map((id) => graph.node(key(id)) as Box),
    lines: edges.map(({ source, target }) => curve(graph.edge(key(source), key(target)).points)),
  };
}

function curve(points: Point[]): string {
  const at = ({ x, y }: Point) => `${x.toFixed(1)} ${y.toFixed(1)}`;
  const bends = points.slice(1, -1).map((point, n, all) => {
    const next = all[n + 1];
    const to = next ? { x: (point.x + next.x) / 2, y: (point.y + next.y) / 2 } : points.at(-1)!;
    return `Q${at(point)} ${at(to)}`;
  });
  return `M${at(points[0]!)}${bends.join("") || `L${at(points.at(-1)!)}`}`;
}
