// The selected step: what it did, the conversation so far, and the state after it.
import type { ComponentChildren } from "preact";
import { useMemo } from "preact/hooks";
import { dollars, duration, nodeName, nodeNames, number, plural, spent, titleOf } from "../format";
import { useKeys, useSetting } from "../hooks";
import { glance } from "../json";
import type { Loaded } from "../load";
import { amend, amended, type Route } from "../router";
import { isLive, standingOfTask } from "../standing";
import type { Step, Task, Thread } from "../types";
import { Empty, Loading, type Parent, Problem, Some, Time, Traceback } from "../ui/parts";
import { Changes, Value } from "../ui/Value";
import { Chat } from "./Chat";
import { conversationIn, type Message } from "./messages";
import { Waterfall } from "./Waterfall";

const TABS = { step: "Step", chat: "Chat", state: "State", calls: "Calls" };
const ENDINGS = {
  resume: "answered",
  signal: "received",
  timer: "woke",
  default: "defaulted",
  timeout: "timed out",
};

interface Props extends Parent {
  thread: Thread;
  step: Loaded<Step>;
  query: Route["query"];
  stream: Message[];
  /** These two stay below every view, and keep what is typed into them. */
  questions: ComponentChildren;
  composer: ComponentChildren;
}

export function Inspector(props: Props) {
  const { thread, query, stream, questions, composer, children } = props;
  const { data: step, error } = props.step;
  const messages = useMemo(() => conversationIn(step?.values), [step]);
  const [plain, setPlain] = useSetting("plain");
  useKeys(Object.fromEntries(Object.keys(TABS).map((tab, n) => [n + 1, () => amend({ tab })])));
  const follows = !query.step && !query.ns;
  const talks =
    (messages.length + stream.length > 0 || (composer && !thread.head)) && !thread.error;
  const usual = talks && !query.step ? "chat" : "step";
  const shown = Object.keys(TABS).find((tab) => tab === query.tab) ?? usual;
  const reruns = step && composer && !query.ns && !isLive(thread);
  return (
    <section class="inspector" aria-label="Step">
      <header>
        <h2>
          {step && <span class="muted">Step {step.step}</span>} {step && titleOf(step)}
        </h2>
        <div class="buttons">{step && children}</div>
      </header>
      <nav class="tabs" aria-label="View">
        {Object.entries(TABS).map(([tab, label]) => (
          <a href={amended({ tab })} aria-current={tab === shown}>
            {label}
          </a>
        ))}
        {shown === "chat" && (
          <button class="link" onClick={() => setPlain(plain ? null : "yes")}>
            {plain ? "Show Markdown" : "Show plain text"}
          </button>
        )}
      </nav>
      {error && !step ? (
        <div class="body">
          <Problem error={error} />
          <a href={amended({ step: null, ns: null })}>Go to the newest step</a>
        </div>
      ) : shown === "chat" ? (
        <Chat
          key={!step}
          stored={messages}
          stream={query.step ? [] : stream}
          queued={follows ? (thread.runs ?? []).map((run) => run.says).filter(Boolean) : []}
          plain={!!plain}
          place={reruns ? { thread, step: step.id } : undefined}
        />
      ) : (
        <div key={shown} class="body" tabIndex={0}>
          {!step ? (
            thread.head || isLive(thread) ? (
              <Loading />
            ) : (
              <Empty title="This thread has no steps" />
            )
          ) : shown === "calls" ? (
            <Waterfall
              id={thread.thread_id}
              ns={query.ns}
              step={step.id}
              version={thread.updated_at!}
              running={thread.status === "running"}
            />
          ) : shown === "state" ? (
            <State step={step} thread={thread} />
          ) : (
            <Details
              key={step.id}
              step={step}
              running={thread.status === "running" && step.current}
            />
          )}
        </div>
      )}
      <div class="dock">
        {questions}
        <div hidden={shown !== "chat" || !follows}>{composer}</div>
      </div>
    </section>
  );
}

function State({ step, thread }: { step: Step; thread: Thread }) {
  const metadata = step.newest ? { ...thread.metadata, ...step.metadata } : step.metadata;
  return (
    <>
      <h3>{step.source === "open" ? "State so far" : "State after this step"}</h3>
      <Value value={step.values} />
      {step.unmerged.length > 0 && <h3>Finished in this step, and yet to be added to that</h3>}
      <Some
        of={step.unmerged}
        show={([node, update]) => <Value value={{ [node]: update }} depth={2} />}
      />
      <h3>Metadata</h3>
      <Value value={{ checkpoint_id: step.checkpoint_id, ...metadata }} />
    </>
  );
}

function Details({ step, running }: { step: Step; running: boolean }) {
  const { usage, seconds } = step;
  const figures = {
    [step.source === "open" ? "Since" : "Ended"]: <Time at={step.at} />,
    [step.waited ? "Duration, with its pause" : "Duration"]: seconds !== null && duration(seconds),
    Tokens: usage && `${number(usage.input)} in · ${number(usage.output)} out`,
    Cost: usage && (usage.cost === null ? "price unknown" : dollars(usage.cost)),
    Model: usage?.models.join(", "),
    Retries: step.retries,
    Next: step.source !== "open" && (nodeNames(step.next) || "end"),
  };
  return (
    <>
      <dl class="figures">
        {Object.entries(figures).map(
          ([name, figure]) =>
            !!figure && (
              <div>
                <dt>{name}</dt>
                <dd>{figure}</dd>
              </div>
            ),
        )}
      </dl>
      {step.source === "input" && (
        <>
          <h3>Input</h3>
          <Value value={step.input} depth={2} />
        </>
      )}
      {step.tasks.length > 0 && <h3>Tasks</h3>}
      <Some
        of={step.tasks}
        atOnce={50}
        show={(task) => <TaskView task={task} running={running} />}
      />
      {step.source !== "input" && (step.source !== "open" || step.changes.length > 0) && (
        <>
          <h3>Changes to the state</h3>
          <Changes diff={step} none="None." />
        </>
      )}
    </>
  );
}

function TaskView({ task, running, inner }: { task: Task; running: boolean; inner?: boolean }) {
  const [word, tone] = standingOfTask(task, running);
  const returned = task.status === "done" && task.result !== null;
  return (
    <div class="task">
      <header>
        <code>{nodeName(task.name)}</code>
        {(inner || task.kind !== "task") && <span class="tag">{task.kind}</span>}
        {task.begun! > 1 && <span class="tag wait">begun {task.begun} times</span>}
        {task.subgraphs.map(({ ns, step }, n) => (
          <a href={amended({ ns, step })}>Open subgraph{n ? ` ${n + 1}` : ""}</a>
        ))}
        <span class="spacer" />
        {task.usage && <span class="muted">{spent(task.usage)}</span>}
        <span class={`status ${tone}`}>{word}</span>
      </header>
      {task.sent && <code class="sent">sent {task.sent}</code>}
      {task.retries.length > 0 && (
        <details class="notice wait">
          <summary>
            {plural(task.retries.length, "retry", "retries")}, the last after {task.retries.at(-1)}
          </summary>
          <pre>{task.retries.map((error, n) => `Attempt ${n + 1}: ${error}`).join("\n")}</pre>
        </details>
      )}
      {task.error && <Traceback failure={task.error} open />}
      {task.answers.map(({ question, answer, by, at, source }) => (
        <p class="notice">
          {glance(question)} → <code>{glance(answer, 400)}</code>{" "}
          <span class="muted">
            {ENDINGS[source]} {by && `by ${by}`} <Time at={at} />
          </span>
        </p>
      ))}
      <Some
        of={task.children}
        atOnce={50}
        show={(child) => <TaskView task={child} running={running} inner />}
      />
      {returned && <Value value={{ returned: task.result }} depth={inner ? 0 : 1} />}
    </div>
  );
}
