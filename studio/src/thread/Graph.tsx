// The graph, with the path taken up to the selected step. Without its code, only that path.
import dagre from "@dagrejs/dagre";
import { useEffect, useMemo, useRef } from "preact/hooks";
import { nodeName, number } from "../format";
import { clip } from "../json";
import type { Drawing, Path, Step, Thread } from "../types";
import { standingOf } from "../ui/parts";
import { nodesOf } from "./Timeline";

const MAX_EDGES = 600; // beyond which the layout would hold the page up
const ENDS = ["__start__", "__end__"];

interface Point {
  x: number;
  y: number;
}

/** The part of a drawing with opened subgraphs that is at `ns`, with its own subgraphs closed. */
export function within(drawing: Drawing, ns: string): Drawing | undefined {
  if (!ns) return drawing;
  const prefix = `${nodesOf(ns).join(":")}:`;
  const inner = (id: string, outside: string) =>
    id.startsWith(prefix) ? id.slice(prefix.length).split(":")[0]! : outside;
  const edges = drawing.edges
    .filter(({ source, target }) => source.startsWith(prefix) || target.startsWith(prefix))
    .map((edge) => ({
      ...edge,
      source: inner(edge.source, ENDS[0]!),
      target: inner(edge.target, ENDS[1]!),
      loop: edge.source === edge.target,
    }))
    .filter(({ source, target, loop }) => loop || source !== target);
  return edges.length ? { nodes: [], edges } : undefined;
}

function layOut(nodes: string[], edges: Drawing["edges"]) {
  const graph = new dagre.graphlib.Graph();
  graph.setGraph({ nodesep: 24, ranksep: 38, edgesep: 16, marginx: 16, marginy: 16 });
  // By number, since a node may be called anything, "constructor" included.
  const key = (id: string) => `n${nodes.indexOf(id)}`;
  for (const id of nodes) {
    const width = Math.max(clip(id, 26).length * 7.3 + 28, 76);
    graph.setNode(key(id), ENDS.includes(id) ? { width: 56, height: 22 } : { width, height: 32 });
  }
  for (const { source, target } of edges) graph.setEdge(key(source), key(target), {});
  dagre.layout(graph);
  const { width, height } = graph.graph() as { width: number; height: number };
  return {
    width,
    height,
    boxes: nodes.map((id) => graph.node(key(id)) as Point & { width: number; height: number }),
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

export function Graph(props: { thread: Thread; drawing?: Drawing; path?: Path; step?: Step }) {
  const { thread, drawing, path, step } = props;
  const visits = new Map(path?.visits);
  const taken = new Set(path?.edges.map(([from, to]) => `${from}:${to}`));
  const active = new Set(
    step?.source === "loop" || step?.source === "open" ? step.nodes.map(([name]) => name) : [],
  );
  const seen = path?.edges.map(([source, target]) => ({ source, target })) ?? [];
  const edges: Drawing["edges"] = drawing?.edges ?? seen;
  const ends = edges.flatMap(({ source, target }) => [source, target]);
  const nodes = [
    ...new Set([
      ...(drawing?.nodes.map(({ id }) => id) ?? []),
      ...ends,
      ...visits.keys(),
      ...active,
    ]),
  ];
  const drawable = nodes.length > 0 && edges.length <= MAX_EDGES;
  const layout = useMemo(() => drawable && layOut(nodes, edges), [JSON.stringify([nodes, edges])]);

  const box = useRef<HTMLDivElement>(null);
  const spot = layout && layout.boxes[nodes.findIndex((id) => active.has(id))];
  useEffect(() => {
    if (!spot || !layout) return;
    const { clientWidth, clientHeight, scrollWidth, scrollHeight } = box.current!;
    const [x, y] = [(spot.x / layout.width) * scrollWidth, (spot.y / layout.height) * scrollHeight];
    box.current!.scrollTo(x - clientWidth / 2, y - clientHeight / 2);
  }, [spot]);

  const reached = (id: string) => visits.has(id) || seen.some(({ target }) => target === id);
  const tone = step?.source !== "open" ? "here" : step.newest ? standingOf(thread)[1] : "idle";
  return (
    <section class="graph" aria-label="Graph">
      <header>
        <h2>Graph</h2>
        {!drawing && <span class="muted">as far as this thread has gone</span>}
      </header>
      <div class="canvas" ref={box}>
        {edges.length > MAX_EDGES && (
          <p class="muted">It has too many edges to draw here. Try perdure draw.</p>
        )}
        {layout && (
          <svg
            role="img"
            aria-label={`The graph, at ${[...active].join(", ") || "no node"}`}
            viewBox={`0 0 ${layout.width} ${layout.height}`}
            style={{ maxWidth: `${layout.width * 1.1}px`, minWidth: `${layout.width * 0.7}px` }}
          >
            {["plain", "taken"].map((kind) => (
              <marker
                id={kind}
                class={kind}
                viewBox="0 0 8 8"
                refX={7}
                refY={4}
                markerWidth={8}
                markerHeight={8}
                markerUnits="userSpaceOnUse"
                orient="auto"
              >
                <path d="M0 .5L8 4L0 7.5z" />
              </marker>
            ))}
            {edges.map(({ source, target, conditional }, n) => {
              // A join is taken a step or more after its earlier sources ran.
              const joined = !conditional && visits.has(source) && reached(target);
              const kind = taken.has(`${source}:${target}`) || joined ? "taken" : "plain";
              return (
                <path
                  class={`edge ${kind} ${conditional ? "choice" : ""}`}
                  d={layout.lines[n]}
                  marker-end={`url(#${kind})`}
                />
              );
            })}
            {nodes.map((id, n) => {
              const { x, y, width, height } = layout.boxes[n]!;
              const [count, isEnd] = [visits.get(id) ?? 0, ENDS.includes(id)];
              const look = active.has(id) ? `active ${tone}` : reached(id) ? "visited" : "";
              return (
                <g class={`node ${isEnd ? "end" : ""} ${look}`} transform={`translate(${x} ${y})`}>
                  <title>{id}</title>
                  <rect
                    x={-width / 2}
                    y={-height / 2}
                    width={width}
                    height={height}
                    rx={isEnd ? 11 : 7}
                  />
                  <text>{clip(nodeName(id), 26)}</text>
                  {count > 1 && !isEnd && (
                    <text class="times" x={width / 2 - 2} y={-height / 2 - 6}>
                      ×{number(count)}
                    </text>
                  )}
                </g>
              );
            })}
          </svg>
        )}
      </div>
    </section>
  );
}
