// The graph, with the path taken up to the selected step. Without its code, only that path.
import { useEffect, useMemo, useRef } from "preact/hooks";
import { number } from "../format";
import { standingOfStep } from "../standing";
import type { Drawing, Path, Step, Thread } from "../types";
import { type Box, isTerminal, labelOf, layOut } from "./layout";

const MAX_EDGES = 600; // beyond which the layout would hold the page up

interface Props {
  thread: Thread;
  drawing?: Drawing;
  path?: Path;
  step?: Step;
}

export function Graph({ thread, drawing, path, step }: Props) {
  const visits = new Map(path?.visits);
  const active = tonesOf(thread, step);
  const seen = path?.edges.map(([source, target]) => ({ source, target })) ?? [];
  const edges: Drawing["edges"] = drawing?.edges ?? seen;
  const declared = drawing?.nodes.map(({ id }) => id) ?? [];
  const nodes = [
    ...new Set([...declared, ...edges.flatMap(endsOf), ...visits.keys(), ...active.keys()]),
  ];
  const drawable = nodes.length > 0 && edges.length <= MAX_EDGES;
  const layout = useMemo(() => drawable && layOut(nodes, edges), [JSON.stringify([nodes, edges])]);

  const canvas = useRef<HTMLDivElement>(null);
  const spot = layout && layout.boxes[nodes.findIndex((id) => active.has(id))];
  useEffect(() => {
    if (!spot || !layout) return;
    const { clientWidth, clientHeight, scrollWidth, scrollHeight } = canvas.current!;
    const [x, y] = [(spot.x / layout.width) * scrollWidth, (spot.y / layout.height) * scrollHeight];
    canvas.current!.scrollTo(x - clientWidth / 2, y - clientHeight / 2);
  }, [spot]);

  const reached = new Set([...visits.keys(), ...seen.flatMap(endsOf)]);
  const isTaken = ({ source, target, conditional }: Edge) =>
    seen.some((one) => one.source === source && one.target === target) ||
    // A join is taken a step or more after its earlier sources ran.
    (!conditional && visits.has(source) && reached.has(target));
  const lookOf = (id: string) =>
    active.has(id) ? `active ${active.get(id)}` : reached.has(id) ? "visited" : "";
  return (
    <section class="graph" aria-label="Graph">
      <header>
        <h2>Graph</h2>
        {!drawing && <span class="muted">as far as this thread has gone</span>}
      </header>
      <div class="canvas" ref={canvas}>
        {edges.length > MAX_EDGES && (
          <p class="muted">It has too many edges to draw here. Try perdure draw.</p>
        )}
        {layout && (
          <svg
            role="img"
            aria-label={`The graph, at ${[...active.keys()].join(", ") || "no node"}`}
            viewBox={`0 0 ${layout.width} ${layout.height}`}
            style={{ maxWidth: `${layout.width * 1.1}px`, minWidth: `${layout.width * 0.7}px` }}
          >
            <Arrowhead kind="plain" />
            <Arrowhead kind="taken" />
            {edges.map((edge, n) => (
              <Arrow edge={edge} line={layout.lines[n]!} kind={isTaken(edge) ? "taken" : "plain"} />
            ))}
            {nodes.map((id, n) => (
              <Node id={id} box={layout.boxes[n]!} look={lookOf(id)} visits={visits.get(id) ?? 0} />
            ))}
          </svg>
        )}
      </div>
    </section>
  );
}

type Edge = Drawing["edges"][0];

const endsOf = ({ source, target }: Edge) => [source, target];

/** The colour of each node of the step. One that is done does not share its neighbour's fate. */
function tonesOf(thread: Thread, step?: Step): Map<string, string> {
  if (step?.source !== "loop" && step?.source !== "open") return new Map();
  const [, tone] = standingOfStep(step, thread);
  const left = step.source === "open" ? step.tasks.filter((task) => task.status !== "done") : [];
  return new Map(
    step.nodes.map(([id]) => [id, left.some((task) => task.name === id) ? tone : "here"]),
  );
}

const Arrowhead = ({ kind }: { kind: string }) => (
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
);

const Arrow = ({ edge, line, kind }: { edge: Edge; line: string; kind: string }) => (
  <path
    class={`edge ${kind} ${edge.conditional ? "choice" : ""}`}
    d={line}
    marker-end={`url(#${kind})`}
  />
);

function Node({ id, box, look, visits }: { id: string; box: Box; look: string; visits: number }) {
  const { x, y, width, height } = box;
  const terminal = isTerminal(id);
  return (
    <g class={`node ${terminal ? "end" : ""} ${look}`} transform={`translate(${x} ${y})`}>
      <title>{id}</title>
      <rect x={-width / 2} y={-height / 2} width={width} height={height} rx={terminal ? 11 : 7} />
      <text>{labelOf(id)}</text>
      {visits > 1 && !terminal && (
        <text class="times" x={width / 2 - 2} y={-height / 2 - 6}>
          ×{number(visits)}
        </text>
      )}
    </g>
  );
}
