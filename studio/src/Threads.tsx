import { useRef } from "preact/hooks";
import { studio } from "./api";
import { graphOf, nodeNames, number, plural, relative, shortId } from "./format";
import { subjectOf } from "./forms/Question";
import { useAbout, useKeys, useListKeys, useScrollMemory, useTitle } from "./hooks";
import { useLoad } from "./load";
import { amend, amended, type Route, threadLink } from "./router";
import { TROUBLES } from "./standing";
import type { Page, Thread } from "./types";
import { Empty, Loading, Pager, Problem, Status, Time } from "./ui/parts";

const STATUSES = {
  "": "All",
  queued: "Queued",
  running: "Running",
  paused: "Paused",
  stuck: "Stuck",
  error: "Failed",
  done: "Done",
};

export function Threads({ query, onNew }: { query: Route["query"]; onNew: () => void }) {
  const { status, graph, user, text, metadata, after } = query;
  const wanted = { status, graph, user, text, metadata, after };
  const url = studio("threads", wanted);
  const { data, error, fresh } = useLoad<Page<Thread>>(url, { every: () => 2000 });
  useTitle("Threads");
  useListKeys(".threads a");
  return (
    <main class="screen" {...useScrollMemory(url, fresh)}>
      <h1 class="unseen">Threads</h1>
      <Filters query={query} seen={data?.items ?? []} />
      <Problem error={error} />
      {!data ? (
        !error && <Loading />
      ) : data.items.length ? (
        <Table threads={data.items} />
      ) : Object.values(wanted).some(Boolean) ? (
        <Empty title={data.after ? "No match among these threads" : "No thread matches"}>
          <a href="#/threads">Clear the filters</a>
        </Empty>
      ) : (
        <NoThreads onNew={onNew} />
      )}
      {data && <Pager page={data} after={after} />}
    </main>
  );
}

function Filters({ query, seen }: { query: Route["query"]; seen: Thread[] }) {
  const graphs = new Set([...useAbout().graphs, ...seen.map(graphOf)]);
  const search = useRef<HTMLDivElement>(null);
  useKeys({ "/": () => search.current!.querySelector("input")!.focus() });
  const box = (name: string, label: string, placeholder = label) => (
    <input
      type="search"
      aria-label={label}
      placeholder={placeholder}
      list={name === "graph" ? "graphs" : undefined}
      value={query[name] ?? ""}
      onInput={(event) => amend({ [name]: event.currentTarget.value, after: null })}
    />
  );
  return (
    <div class="filters">
      <nav class="segments" aria-label="Status">
        {Object.entries(STATUSES).map(([status, label]) => (
          <a href={amended({ status, after: null })} aria-current={status === (query.status ?? "")}>
            {label}
          </a>
        ))}
      </nav>
      <div class="boxes" ref={search} role="search">
        {box("text", "Thread id")}
        {box("graph", "Graph")}
        {box("user", "User")}
        {box("metadata", "Metadata", "Metadata: key=value")}
        <datalist id="graphs">
          {[...graphs].map((graph) => (
            <option value={graph} />
          ))}
        </datalist>
      </div>
    </div>
  );
}

function Table({ threads }: { threads: Thread[] }) {
  return (
    <table class="threads">
      <thead>
        <tr>
          {["Status", "Thread", "Latest", "Graph", "User", "Step", "Active"].map((name) => (
            <th class={`of-${name.toLowerCase()}`}>{name}</th>
          ))}
        </tr>
      </thead>
      <tbody>
        {threads.map((thread) => (
          <tr key={thread.thread_id} class={thread.stuck ? "stuck" : ""}>
            <td class="of-status">
              <Status thread={thread} />
            </td>
            <td class="of-thread">
              <a href={threadLink(thread.thread_id)} title={thread.thread_id}>
                {shortId(thread.thread_id)}
              </a>
            </td>
            <td class="of-latest" title={latestOf(thread)}>
              {latestOf(thread)}
            </td>
            <td class="of-graph">{graphOf(thread)}</td>
            <td class="of-user">{thread.owner}</td>
            <td class="of-step">{typeof thread.step === "number" && number(thread.step)}</td>
            <td class="of-active">
              <Time at={thread.active_at} />
            </td>
          </tr>
        ))}
      </tbody>
    </table>
  );
}

export function latestOf(thread: Thread): string {
  const { stuck, error, status, next = [], gist = "", queued } = thread;
  const wait = thread.cancelled ? undefined : thread.waits[0];
  const at = (nodes: string[]) => (nodes.length ? `At ${nodeNames(nodes)}: ` : "");
  const more = queued ? ` · ${plural(queued, "run")} queued` : "";
  if (stuck) return at(next) + TROUBLES[stuck];
  if (status === "queued") return `${plural(queued || 1, "run")} queued`;
  if (error && thread.failed_to_start) return `Before its first step: ${error.summary}`;
  if (error) return at(thread.halted_in.length ? thread.halted_in : next) + error.summary + more;
  if (status === "running") return `At ${nodeNames(next) || "its end"}${more}`;
  if (wait?.kind === "sleep") return `${at(next)}Wakes ${relative(wait.until!)}${more}`;
  if (wait) return at(next) + subjectOf(wait) + more;
  return status === "paused" && next.length ? `Before ${nodeNames(next)}${more}` : gist;
}

function NoThreads({ onNew }: { onNew: () => void }) {
  return (
    <Empty title="No threads yet">
      <p>Every run of a graph on this database shows up here as it happens.</p>
      {useAbout().graphs.length ? (
        <button class="primary" onClick={onNew}>
          Start a run
        </button>
      ) : (
        <code>perdure run app.py:graph --input '{"{}"}'</code>
      )}
    </Empty>
  );
}
