// One thread. Without a step in the address, it follows the newest.
import { useState } from "preact/hooks";
import * as actions from "../actions";
import { path as pathOf, studio } from "../api";
import { spent } from "../format";
import { NewRun } from "../forms/NewRun";
import { Question, subjectOf, useOpen } from "../forms/Question";
import { Rewrite, Signal } from "../forms/Steering";
import { useAction, useKeys, useLoad, useTitle } from "../hooks";
import { amend, type Route } from "../router";
import { TROUBLES } from "../Threads";
import type { Drawing, Path, Step, Thread } from "../types";
import { Empty, Loading, Problem, standingOf, Status, Time, Traceback } from "../ui/parts";
import { Compare } from "./Compare";
import { Graph, within } from "./Graph";
import { Inspector } from "./Inspector";
import { useStream } from "./stream";
import { Timeline } from "./Timeline";

type Query = Route["query"];

export function ThreadScreen({ id, query }: { id: string; query: Query }) {
  const [busy, setBusy] = useState(true);
  const { data, error } = useLoad<Thread>(studio("thread", { id }), busy ? 400 : 1500);
  if (data) setBusy(standingOf(data)[1] === "live");
  useTitle(id);
  if (data) return <Loaded thread={data} query={query} offline={error?.message} />;
  if (error?.status !== 404)
    return <main class="screen">{error ? <Problem error={error} /> : <Loading />}</main>;
  return (
    <Empty title="There is no such thread">
      <p>{error.message} It may have been deleted, or be in another database.</p>
      <a href="#/threads">See the threads</a>
    </Empty>
  );
}

function Loaded({ thread, query, offline }: { thread: Thread; query: Query; offline?: string }) {
  const ns = query.ns ?? "";
  const place = { id: thread.thread_id, ns, step: query.step };
  const running = thread.status === "running";
  // Tasks and subgraphs move on while the thread's newest checkpoint stays the same.
  const version = `${thread.head} ${thread.active_at} ${thread.status}`;
  const begun = !!(thread.head || thread.damage);
  const [watch, setWatch] = useState(false);
  const step = useLoad<Step>(
    begun ? studio("step", place) : null,
    running && watch ? 1000 : 0,
    version + watch,
  );
  setWatch(step.data?.source === "open");
  const moved = `${version} ${ns && step.data?.id}`;
  // Last, since it reads the whole branch.
  const path = useLoad<Path>(step.data ? studio("path", place) : null, 0, moved).data;
  const graph = thread.graph_id && pathOf`assistants/${thread.graph_id}/graph`;
  const declared = useLoad<Drawing>(graph && (ns ? `${graph}?xray=true` : graph));
  const drawing = declared.fresh && declared.data ? within(declared.data, ns) : undefined;
  const stream = useStream(thread);

  // A dialog keeps the step that it was opened on, however the thread moves on.
  const [dialog, setDialog] = useState<{ kind: string; step?: Step } | null>(null);
  const open = (kind: string) => () => setDialog({ kind, step: step.data });
  const close = () => setDialog(null);
  const rewrites = !!thread.graph_id && !ns && !!step.data && standingOf(thread)[1] !== "live";
  const compare = () => step.data && amend({ compare: "other", step: step.data.id });
  useKeys({ f: rewrites && open("fork"), e: rewrites && open("edit"), c: compare });

  return (
    <main class="thread">
      <Heading thread={thread} path={ns ? undefined : path} open={open} />
      <Notices thread={thread} offline={offline} />
      {!begun ? (
        <Empty title={thread.runs?.length ? "Starting…" : "This thread has no steps"} />
      ) : (
        <div class="panes">
          <Timeline
            key={ns}
            {...place}
            version={moved}
            thread={thread}
            callers={step.data?.callers}
          />
          <Inspector thread={thread} step={step} query={query} stream={stream}>
            <button onClick={compare}>Compare</button>
            {rewrites && <button onClick={open("edit")}>Edit state</button>}
            {rewrites && <button onClick={open("fork")}>Fork</button>}
          </Inspector>
          <aside class="side">
            <Waits thread={thread} />
            <Graph thread={thread} drawing={drawing} path={path} step={step.data} />
          </aside>
        </div>
      )}
      {dialog?.kind === "input" && <NewRun thread={thread} onClose={close} />}
      {dialog?.kind === "signal" && <Signal thread={thread} onClose={close} />}
      {(dialog?.kind === "fork" || dialog?.kind === "edit") && (
        <Rewrite
          thread={thread}
          step={dialog.step!}
          nodes={drawing?.nodes.map((node) => node.id).filter((id) => id !== "__end__") ?? []}
          forks={dialog.kind === "fork"}
          onClose={close}
        />
      )}
      {query.compare && step.data && <Compare {...place} step={step.data} other={query.compare} />}
    </main>
  );
}

function Heading(props: { thread: Thread; path?: Path; open: (kind: string) => () => void }) {
  const { thread, path, open } = props;
  const { error, perform } = useAction();
  const live = standingOf(thread)[1] === "live";
  const wakes = !thread.cancelled && thread.waits.some((wait) => wait.until || wait.signal);
  const halted = thread.status !== "paused" || thread.cancelled || !thread.waits.length;
  const continues = !live && halted && !!thread.next?.length;
  const resume = () => actions.run(thread).then(() => amend({ step: null }));
  return (
    <header class="heading">
      <div>
        <h1>
          <span class="id">{thread.thread_id}</span> <Status thread={thread} />
        </h1>
        <p class="facts">
          <span>{thread.graph_id ?? thread.graph}</span>
          {thread.owner && <span>{thread.owner}</span>}
          <span>
            began <Time at={thread.created_at} />
          </span>
          {path?.usage && <span title="Up to the selected step">{spent(path.usage)}</span>}
        </p>
      </div>
      {thread.graph_id && (
        <div class="buttons">
          {(live || wakes || thread.status === "crashed") && (
            <button onClick={() => perform(() => actions.cancel(thread))}>
              {live ? "Cancel run" : "Cancel"}
            </button>
          )}
          <button onClick={open("signal")}>Signal</button>
          <button onClick={open("input")}>New input</button>
          {continues && (
            <button class="primary" onClick={() => perform(resume)}>
              {thread.status === "error" ? "Retry" : "Continue"}
            </button>
          )}
        </div>
      )}
      <Problem error={error} />
    </header>
  );
}

function Notices({ thread, offline }: { thread: Thread; offline?: string }) {
  const withheld = thread.status === "done" ? [] : (thread.withheld ?? []);
  return (
    <div class="notices">
      <Problem error={offline} />
      {thread.stuck && <p class="notice bad">{thread.damage ?? TROUBLES[thread.stuck]}</p>}
      {thread.error && <Traceback failure={thread.error} />}
      {thread.refused && <p class="notice bad">The last run failed: {thread.refused}</p>}
      {withheld.length > 0 && (
        <p class="notice wait">
          Not stored, being secret or no plain data: {withheld.join(", ")}. Whoever continues the
          thread must give that again.
        </p>
      )}
    </div>
  );
}

function Waits({ thread }: { thread: Thread }) {
  const waits = useOpen(thread.waits);
  return (
    <div class="waits">
      {waits.map((wait) =>
        wait.kind === "sleep" || wait.kind === "signal" ? (
          <p class="notice">
            {subjectOf(wait)}
            {wait.until && [
              wait.signal ? ", and gives up " : ", and is due ",
              <Time at={wait.until} />,
            ]}
            .
          </p>
        ) : (
          <Question key={wait.id} wait={wait} thread={thread} />
        ),
      )}
    </div>
  );
}
