// One thread. Without a step in the address, it follows the newest.
import { useState } from "preact/hooks";
import * as actions from "../actions";
import { path, studio } from "../api";
import { graphOf, spent } from "../format";
import { useAnswering } from "../forms/answering";
import { NewRun } from "../forms/NewRun";
import { Question, subjectOf } from "../forms/Question";
import { Cancel, Rewrite, Signal } from "../forms/Steering";
import { Replay, SaveCase } from "../forms/Testing";
import { useAbout, useAction, useKeys, useTitle } from "../hooks";
import { useLoad } from "../load";
import { amend, type Route, threadLink } from "../router";
import { isLive, takesNoAnswer, TROUBLES } from "../standing";
import type { ChatInput, Drawing, Path, Step, Thread, Usage } from "../types";
import { Empty, Loading, Problem, Status, Time, Traceback } from "../ui/parts";
import { Children } from "./Children";
import { Compare, OTHER } from "./Compare";
import { Composer } from "./Composer";
import { Graph } from "./Graph";
import { Inspector } from "./Inspector";
import { END, within } from "./layout";
import { useStream } from "./stream";
import { Timeline } from "./Timeline";

type Query = Route["query"];
type DialogKind = "input" | "cancel" | "signal" | "fork" | "edit" | "case" | "replay";

export function ThreadScreen({ id, query }: { id: string; query: Query }) {
  const every = (thread?: Thread) => (thread && isLive(thread) ? 400 : 1500);
  const { data, error } = useLoad<Thread>(studio("thread", { id }), { every });
  useTitle(id);
  if (data) return <Found thread={data} query={query} offline={error?.message} />;
  if (error?.status !== 404) {
    return <main class="screen">{error ? <Problem error={error} /> : <Loading />}</main>;
  }
  return (
    <Empty title="There is no such thread">
      <p>{error.message} It may have been deleted, or be in another database.</p>
      <a href="#/threads">See the threads</a>
    </Empty>
  );
}

const hasBegun = (thread: Thread) => !!(thread.head || thread.damage);

/** The selected step, the path to it, and its graph. `version` changes when they may have. */
function useStep(thread: Thread, place: { id: string; ns: string; step?: string }) {
  const { ns } = place;
  const ofThread = `${thread.head} ${thread.active_at} ${thread.updated_at} ${thread.status}`;
  // Tasks and subgraphs move on while the thread's newest checkpoint stays the same.
  const every = (step?: Step) =>
    thread.status === "running" && step?.source === "open" ? 1000 : 0;
  const step = useLoad<Step>(hasBegun(thread) ? studio("step", place) : null, {
    every,
    version: ofThread,
  });
  const version = `${ofThread} ${ns && step.data?.id}`;
  // Last, since it reads the whole branch.
  const taken = useLoad<Path>(step.data ? studio("path", place) : null, { version }).data;
  const graph = thread.graph_id && path`assistants/${thread.graph_id}/graph`;
  const declared = useLoad<Drawing>(graph && (ns ? `${graph}?xray=true` : graph));
  const drawing = declared.fresh && declared.data ? within(declared.data, ns) : undefined;
  return { step, version, taken, drawing };
}

function Found({ thread, query, offline }: { thread: Thread; query: Query; offline?: string }) {
  const ns = query.ns ?? "";
  const place = { id: thread.thread_id, ns, step: query.step };
  const { step, version, taken, drawing } = useStep(thread, place);
  const stream = useStream(thread);
  // The step before stays on the screen until the selected one has come, but no dialog acts on it.
  const selected = step.fresh ? step.data : undefined;

  const [dialog, setDialog] = useState<DialogKind | null>(null);
  const open = (kind: DialogKind) => () => setDialog(kind);
  const close = () => setDialog(null);
  const { error, perform } = useAction();
  const cancel = () =>
    thread.runs?.some((run) => !run.begun)
      ? setDialog("cancel")
      : perform(() => actions.cancel(thread));
  const chat = useLoad<ChatInput>(thread.graph_id && studio("chat", { id: thread.thread_id })).data;
  const composer = chat?.key && (
    <Composer thread={thread} input={chat} values={step.data?.values} onStop={cancel} />
  );
  const rewrites = !!thread.graph_id && !ns && !!step.data && !isLive(thread);
  const compare = () => amend({ compare: OTHER, step: query.step ?? selected?.id });
  useKeys({ f: rewrites && open("fork"), e: rewrites && open("edit"), c: compare });

  return (
    <main class="thread">
      <Heading thread={thread} usage={ns ? null : taken?.usage} open={open} cancel={cancel} />
      <Notices thread={thread} problem={offline ?? error} />
      <div class="panes">
        <Timeline key={ns} {...{ ...place, version, thread }} callers={step.data?.callers} />
        <Inspector
          {...{ thread, step, query, stream, composer }}
          questions={<Questions thread={thread} />}
        >
          <button onClick={compare}>Compare</button>
          {rewrites && <button onClick={open("edit")}>Edit state</button>}
          {rewrites && <button onClick={open("fork")}>Fork</button>}
        </Inspector>
        <aside class="side">
          <Waits thread={thread} />
          <Children thread={thread} />
          <Graph thread={thread} drawing={drawing} path={taken} step={step.data} />
        </aside>
      </div>
      {dialog === "cancel" && <Cancel thread={thread} onClose={close} />}
      {dialog === "input" && <NewRun thread={thread} onClose={close} />}
      {dialog === "case" && <SaveCase thread={thread} onClose={close} />}
      {dialog === "replay" && <Replay thread={thread} onClose={close} />}
      {dialog === "signal" && <Signal thread={thread} onClose={close} />}
      {(dialog === "fork" || dialog === "edit") && selected && (
        <Rewrite
          thread={thread}
          step={selected}
          nodes={drawing?.nodes.map((node) => node.id).filter((id) => id !== END) ?? []}
          forks={dialog === "fork"}
          onClose={close}
        />
      )}
      {query.compare && selected && <Compare {...place} step={selected} other={query.compare} />}
    </main>
  );
}

interface HeadingProps {
  thread: Thread;
  usage?: Usage | null;
  open: (kind: DialogKind) => () => void;
  cancel: () => void;
}

function Heading({ thread, usage, open, cancel }: HeadingProps) {
  const { error, perform } = useAction();
  const live = isLive(thread);
  const tests = useAbout().operator && !!thread.head;
  const wakes = !thread.cancelled && thread.waits.some((wait) => wait.until || takesNoAnswer(wait));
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
          <span>{graphOf(thread)}</span>
          {thread.owner && <span>{thread.owner}</span>}
          {thread.parent_id && <a href={threadLink(thread.parent_id)}>Its parent</a>}
          <span>
            began <Time at={thread.created_at} />
          </span>
          {usage && <span title="Up to the selected step">{spent(usage)}</span>}
          {tests && (
            <button class="link" onClick={open("case")}>
              Save as test case
            </button>
          )}
          {tests && thread.graph_id && (
            <button class="link" onClick={open("replay")}>
              Replay on this code
            </button>
          )}
        </p>
      </div>
      {thread.graph_id && (
        <div class="buttons">
          {(live || wakes || !!thread.runs?.length || thread.status === "crashed") && (
            <button class="acts" onClick={cancel}>
              {live ? "Cancel run" : "Cancel"}
            </button>
          )}
          <button onClick={open("signal")}>Signal</button>
          <button onClick={open("input")}>New input</button>
          {continues && (
            <button key={thread.updated_at} class="primary acts" onClick={() => perform(resume)}>
              {thread.status === "error" ? "Retry" : "Continue"}
            </button>
          )}
        </div>
      )}
      <Problem error={error} />
    </header>
  );
}

function Notices({ thread, problem }: { thread: Thread; problem?: string }) {
  const withheld = thread.status === "done" ? [] : (thread.withheld ?? []);
  return (
    <div class="notices">
      <Problem error={problem} />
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
  const passive = thread.cancelled ? [] : thread.waits.filter(takesNoAnswer);
  return (
    <div class="waits">
      {passive.map((wait) => (
        <p key={wait.id} class="notice">
          {subjectOf(wait)}
          {wait.until && (
            <>
              , and {wait.signal ? "gives up" : "is due"} <Time at={wait.until} />
            </>
          )}
          .
        </p>
      ))}
    </div>
  );
}

function Questions({ thread }: { thread: Thread }) {
  const asked = thread.waits.filter((wait) => !takesNoAnswer(wait));
  return useAnswering(asked.map((wait) => ({ ...wait, thread }))).map((open) => (
    <Question key={open.key} open={open}>
      {thread.status === "error" && open.listed && (
        <p class="muted">The step has failed. A new answer replaces any that it was given.</p>
      )}
    </Question>
  ));
}
