// Every step of one namespace, oldest first, with its branches drawn as rails.
// Only the rows in view are fetched and rendered.
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { get, studio } from "../api";
import { counted, duration, nodeName, nodesOf, plural, titleOf, tokens } from "../format";
import { useKeys } from "../hooks";
import { useLoad } from "../load";
import { amend, amended } from "../router";
import { standingOfStep } from "../standing";
import type { Branch, Rows, Step, Thread } from "../types";
import { Loading, Problem } from "../ui/parts";

const ROW = 30; // pixels, as in timeline.css
const LANE = 12;
const MAX_LANES = 6;
const BLOCK = 60; // rows. Three blocks are fetched: the one in view, and its neighbours

type Place = NonNullable<Rows["selected"]>;

interface Props {
  id: string;
  ns: string;
  step?: string;
  version: string;
  thread: Thread;
  callers?: Step["callers"];
}

export function Timeline({ id, ns, step, version, thread, callers }: Props) {
  const [offset, setOffset] = useState<number>();
  const query = { id, ns, step, offset, limit: 3 * BLOCK };
  const { data, error, fresh } = useLoad<Rows>(studio("timeline", query), { version });
  const found = data && locate(data, step);
  const selected = found ?? data?.selected;
  const box = useScrolling(selected?.index, !step);

  const select = async (index: number) => {
    if (!data || index < 0 || index >= data.total) return;
    const from = location.hash;
    const row = data.rows[index - data.offset] ?? (await rowAt(id, ns, index));
    if (row && location.hash === from) amend({ step: row.id });
  };
  const follow = () => {
    amend({ step: null });
    box.current!.scrollTop = box.current!.scrollHeight;
  };
  const move = (by: number) => () => selected && (found || fresh) && select(selected.index + by);
  useKeys({ j: move(1), k: move(-1), g: () => select(0), G: follow });

  const onScroll = () => {
    const middle = (box.current!.scrollTop + box.current!.clientHeight / 2) / ROW;
    setOffset(Math.max(Math.floor(middle / BLOCK) - 1, 0) * BLOCK);
  };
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
        {data && selected && <List page={data} selected={selected} thread={thread} />}
      </div>
    </section>
  );
}

/** Where a step is, if that can be told without asking. No step means the newest. */
function locate({ rows, offset, total, branches }: Rows, step?: string): Place | undefined {
  if (!total) return undefined;
  if (!step) return { index: total - 1, branch: branches.findIndex((b) => b.last === total - 1) };
  const n = rows.findIndex((row) => row.id === step);
  return n < 0 ? undefined : { index: offset + n, branch: rows[n]!.branch };
}

const rowAt = (id: string, ns: string, offset: number) =>
  get<Rows>(studio("timeline", { id, ns, offset, limit: 1 })).then(
    ({ rows }) => rows[0],
    () => undefined, // the page tells of an outage by itself
  );

/** Brings a selected row into view. Whoever has scrolled away from a live thread's end stays. */
function useScrolling(index: number | undefined, follows: boolean) {
  const box = useRef<HTMLDivElement>(null);
  const followed = useRef<number | undefined>(undefined);
  useLayoutEffect(() => {
    const before = followed.current;
    followed.current = follows ? index : undefined;
    if (index === undefined) return;
    const { scrollTop, clientHeight } = box.current!;
    const isNear = (row: number) =>
      row * ROW >= scrollTop - ROW && row * ROW <= scrollTop + clientHeight + ROW;
    if (follows && before !== undefined && !isNear(before)) return;
    const top = index * ROW;
    box.current!.scrollTop = isNear(index)
      ? Math.min(top, Math.max(scrollTop, top + ROW - clientHeight))
      : top - clientHeight / 2;
  }, [index, follows]);
  return box;
}

function List({ page, selected, thread }: { page: Rows; selected: Place; thread: Thread }) {
  const { rows, offset, total, branches } = page;
  const reach = reachOf(branches, selected.branch);
  const digits = Math.max(String(total).length, 2);
  return (
    <ol style={{ height: `${total * ROW}px` }}>
      {rows.map((row, n) => {
        const index = offset + n;
        const [word, tone] = row.source === "open" ? standingOfStep(row, thread) : [];
        const isOnTheWay = index <= (reach.get(row.branch) ?? -1);
        return (
          <li key={row.id} style={{ top: `${index * ROW}px` }}>
            <a
              href={amended({ step: row.id })}
              class={`${row.source} ${isOnTheWay ? "" : "aside"}`}
              aria-current={index === selected.index}
              tabIndex={index === selected.index ? 0 : -1}
            >
              <Rails branches={branches} index={index} own={row.branch} tone={tone} />
              <span class="number" style={{ minWidth: `${digits}ch` }}>
                {row.step}
              </span>
              <span class="name">
                {titleOf(row)}{" "}
                <small>{counted(row.children.filter(([name]) => name !== titleOf(row)))}</small>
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
