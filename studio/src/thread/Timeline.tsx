// Every step of one namespace, oldest first, with its branches drawn as rails.
// Only the rows in view are fetched and rendered.
import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";
import { get, studio } from "../api";
import { counted, duration, nodeName, plural, titleOf, tokens } from "../format";
import { useKeys, useLoad } from "../hooks";
import { amend, amended } from "../router";
import type { Branch, Rows, Step, Thread } from "../types";
import { Loading, Problem, standingOf } from "../ui/parts";

const ROW = 30; // pixels, as in timeline.css
const LANE = 12;
const MAX_LANES = 6;
const BLOCK = 60; // rows. Three blocks are fetched: the one in view, and its neighbours

interface Props {
  id: string;
  ns: string;
  step?: string;
  version: string;
  thread: Thread;
  callers?: Step["callers"];
}

export function Timeline({ id, ns, step, version, thread, callers }: Props) {
  const box = useRef<HTMLDivElement>(null);
  const [offset, setOffset] = useState<number>();
  const query = { id, ns, step, offset, limit: 3 * BLOCK };
  const { data, error, fresh } = useLoad<Rows>(studio("timeline", query), 0, version);
  const local = data?.rows.findIndex((row) => row.id === step) ?? -1;
  const selected =
    local < 0 ? data?.selected : { index: data!.offset + local, branch: data!.rows[local]!.branch };

  useLayoutEffect(() => {
    if (!selected) return;
    const { scrollTop, clientHeight } = box.current!;
    const top = selected.index * ROW;
    if (top < scrollTop - ROW || top > scrollTop + clientHeight + ROW) {
      box.current!.scrollTop = top - clientHeight / 2;
    } else {
      box.current!.scrollTop = Math.min(top, Math.max(scrollTop, top + ROW - clientHeight));
    }
  }, [selected?.index]);

  // Keys may come faster than the address changes.
  const aim = useRef(0);
  useEffect(() => void (aim.current = selected?.index ?? 0), [selected?.index, fresh]);
  const select = async (index: number) => {
    if (!data || index < 0 || index >= data.total) return;
    aim.current = index;
    const far = () => get<Rows>(studio("timeline", { id, ns, offset: index, limit: 1 }));
    amend({ step: (data.rows[index - data.offset] ?? (await far()).rows[0])?.id });
  };
  useKeys({
    j: () => select(aim.current + 1),
    k: () => select(aim.current - 1),
    g: () => select(0),
    G: () => amend({ step: null }),
  });

  const onScroll = () => {
    const middle = (box.current!.scrollTop + box.current!.clientHeight / 2) / ROW;
    setOffset(Math.max(Math.floor(middle / BLOCK) - 1, 0) * BLOCK);
  };
  const reach = data && selected ? reachOf(data.branches, selected.branch) : new Map();
  return (
    <section class="timeline" aria-label="Timeline">
      <header>
        <h2>{data ? plural(data.total, "step") : "Steps"}</h2>
        {data && data.branches.length > 1 && (
          <span class="muted">{data.branches.length} branches</span>
        )}
        <span class="spacer" />
        {step && <a href={amended({ step: null })}>Newest</a>}
      </header>
      {ns && <Crumbs ns={ns} callers={callers ?? []} />}
      <div class="rows" ref={box} onScroll={onScroll}>
        {error?.status !== 404 && <Problem error={error} />}
        {!data && !error && <Loading />}
        <ol style={{ height: `${(data?.total ?? 0) * ROW}px` }}>
          {data?.rows.map((row, n) => {
            const index = data.offset + n;
            const [word, tone] =
              row.source !== "open"
                ? []
                : index === data.total - 1
                  ? standingOf(thread)
                  : ["unfinished", "idle"];
            const isSelected = index === selected?.index;
            return (
              <li key={row.id} style={{ top: `${index * ROW}px` }}>
                <a
                  href={amended({ step: row.id })}
                  class={`${row.source} ${index <= reach.get(row.branch) ? "" : "aside"}`}
                  aria-current={isSelected}
                  tabIndex={isSelected ? 0 : -1}
                >
                  <Rails branches={data.branches} index={index} own={row.branch} tone={tone} />
                  <span
                    class="number"
                    style={{ minWidth: `${Math.max(String(data.total).length, 2)}ch` }}
                  >
                    {row.step}
                  </span>
                  <span class="name">
                    {titleOf(row)} <small>{counted(row.children)}</small>
                  </span>
                  {row.retries > 0 && (
                    <span class="tag wait">{plural(row.retries, "retry", "retries")}</span>
                  )}
                  {row.usage && <small>{tokens(row.usage)}</small>}
                  {word ? (
                    <span class={`word ${tone}`}>{word}</span>
                  ) : (
                    <small class="took">{row.seconds !== null && duration(row.seconds)}</small>
                  )}
                </a>
              </li>
            );
          })}
        </ol>
      </div>
    </section>
  );
}

/** For the selected branch and each that it comes from: the last row that is on its way. */
function reachOf(branches: Branch[], selected: number): Map<number, number> {
  const reach = new Map([[selected, Infinity]]);
  for (let one = branches[selected]!; one.parent !== null; one = branches[one.parent]!) {
    reach.set(one.parent, one.leaves_at);
  }
  return reach;
}

function Rails(props: { branches: Branch[]; index: number; own: number; tone?: string }) {
  const { branches, index, own, tone } = props;
  const x = (branch: Branch) => (Math.min(branch.lane, MAX_LANES - 1) + 0.5) * LANE;
  const middle = ROW / 2;
  let [rails, width] = ["", 0];
  for (const branch of branches) {
    width = Math.max(width, x(branch) + LANE / 2);
    if (index < branch.leaves_at || index > branch.last) continue;
    if (index === branch.leaves_at && branch.parent !== null) {
      rails += `M${x(branches[branch.parent]!)} ${middle}Q${x(branch)} ${middle} ${x(branch)} ${ROW}`;
    } else {
      rails += `M${x(branch)} ${index === branch.leaves_at ? middle : 0}V${index === branch.last ? middle : ROW}`;
    }
  }
  return (
    <svg class={`rails ${tone ?? ""}`} width={width} height={ROW} aria-hidden="true">
      <path d={rails} />
      <circle cx={x(branches[own]!)} cy={middle} r={3.5} />
    </svg>
  );
}

function Crumbs({ ns, callers }: { ns: string; callers: Step["callers"] }) {
  const nameOf = (ns: string) => nodeName(nodesOf(ns).at(-1) ?? "Thread");
  const above = callers.length ? callers : [["", null] as const];
  return (
    <nav class="crumbs" aria-label="Subgraph">
      {above.map(([ns, step]) => (
        <a href={amended({ ns, step })}>{nameOf(ns)}</a>
      ))}
      <b>{nameOf(ns)}</b>
    </nav>
  );
}

/** The nodes that lead to a namespace, whose other parts are task ids and the numbers of calls. */
export const nodesOf = (ns: string) =>
  ns
    .split("|")
    .filter((part, n) => (n ? !/^[\d.]*$/.test(part) : part))
    .map((part) => part.split(":")[0]!);
