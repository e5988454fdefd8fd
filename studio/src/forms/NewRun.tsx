import { useState } from "preact/hooks";
import * as actions from "../actions";
import { path, type Query, studio } from "../api";
import { nodeNames } from "../format";
import { useAbout } from "../hooks";
import { clip } from "../json";
import { useLoad } from "../load";
import { go, threadLink } from "../router";
import { isLive } from "../standing";
import type { JsonObject, Options, Schemas, Thread } from "../types";
import { Dialog, Loading, Problem } from "../ui/parts";
import { type Doubt, Form, Labelled, useFields } from "./Form";
import { subjectOf } from "./Question";

/** What the thread would lose by a new input. */
export function lossBy(thread: Thread): string | undefined {
  const { waits, next = [], status, stopped } = thread;
  if (isLive(thread)) {
    return "This waits for the run under way, and drops any question that that run ends on.";
  }
  if (waits.length && status !== "error") {
    return `This drops what the thread waits for: “${clip(waits.map(subjectOf).join("”, “"), 300)}”.`;
  }
  if (status === "paused" && next.length && !stopped) {
    return `This drops the step that the thread is paused before: ${nodeNames(next)}.`;
  }
}

export const useSchemas = (graph: string) => useLoad<Schemas>(path`assistants/${graph}/schemas`);

interface Props {
  /** Without it, the run gets a new thread. */
  thread?: Thread;
  onClose: () => void;
}

export function NewRun({ thread, onClose }: Props) {
  const { graphs } = useAbout();
  const [chosen, choose] = useState<string>();
  const graph = thread?.graph_id ?? chosen ?? graphs[0]!;
  const { data, error, fresh } = useSchemas(graph);
  const options = useLoad<Options>(thread ? studio("options", { id: thread.thread_id }) : null);
  const context = options.data?.context;
  return (
    <Dialog title={thread ? "New input" : "New run"} onClose={onClose}>
      {!thread && (
        <Labelled label="Graph">
          <select value={graph} onChange={(event) => choose(event.currentTarget.value)}>
            {graphs.map((id) => (
              <option value={id}>{id}</option>
            ))}
          </select>
        </Labelled>
      )}
      <Problem error={error ?? options.error} />
      {data && fresh && (context || !thread) ? (
        // Whoever goes through the graphs by arrow key keeps the focus there.
        <Inputs
          key={graph}
          {...{ graph, thread, context, onClose }}
          schemas={data}
          focus={!chosen}
        />
      ) : (
        !error && !options.error && <Loading />
      )}
    </Dialog>
  );
}

interface InputsProps extends Props {
  graph: string;
  schemas: Schemas;
  /** That of the thread's last run. */
  context?: JsonObject;
  focus: boolean;
}

function Inputs({ graph, schemas, thread, context: earlier = {}, focus, onClose }: InputsProps) {
  // A state's schema calls every key required, though an input rarely has them all.
  const input = useFields(schemas.input_schema, "Input", false);
  const context = useFields(schemas.context_schema, "Context", false, ownOf(earlier, schemas));
  const show = (id: string, query?: Query) => {
    go(threadLink(id, query));
    onClose();
  };
  const submit = async (data: FormData, choice: string, doubt: Doubt) => {
    if (choice === "chat") return show(await actions.start(graph), { tab: "chat" });
    const given = schemas.context_schema ? { context: context.read(data, doubt) ?? {} } : undefined;
    const order = { input: input.read(data, doubt) ?? {}, ...given };
    if (thread) await (isLive(thread) ? actions.runLater : actions.run)(thread, order);
    show(thread?.thread_id ?? (await actions.start(graph, order)));
  };
  const loss = thread && lossBy(thread);
  const { messages, prompt } = schemas.input_schema?.properties ?? {};
  const buttons = (
    <>
      <button class="primary">{loss ? "Start anyway" : "Start"}</button>
      {!thread && (messages || prompt) && !schemas.context_schema?.required && (
        <button value="chat">Open an empty chat</button>
      )}
    </>
  );
  return (
    <Form focus={focus} onSubmit={submit} buttons={buttons}>
      {loss && <p class="notice wait">{loss}</p>}
      {input.view}
      {schemas.context_schema && (
        <fieldset>
          <legend>Context</legend>
          {context.view}
        </fieldset>
      )}
    </Form>
  );
}

/** The part of a context that the graph takes. */
function ownOf(context: JsonObject, { context_schema }: Schemas): JsonObject | undefined {
  const known = context_schema?.properties;
  const own = Object.entries(context).filter(([key]) => !known || key in known);
  return own.length ? Object.fromEntries(own) : undefined;
}
