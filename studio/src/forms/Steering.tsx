// The dialogs that change a thread: edit or fork it, send it a signal, and cancel its runs.
import { useState } from "preact/hooks";
import * as actions from "../actions";
import { studio } from "../api";
import { nodeNames, plural } from "../format";
import { isObject, pretty } from "../json";
import { useLoad } from "../load";
import { amend } from "../router";
import type { Json, JsonObject, Schema, Schemas, Step, Thread } from "../types";
import { Dialog, Loading, Problem } from "../ui/parts";
import { type Doubt, Form, JsonBox, Labelled, useFields } from "./Form";
import { useSchemas } from "./NewRun";
import { jsonIn } from "./schema";

interface RewriteProps {
  thread: Thread;
  step: Step;
  nodes: string[];
  forks: boolean;
  onClose: () => void;
}

export function Rewrite(props: RewriteProps) {
  const { thread, forks, onClose } = props;
  const [step] = useState(props.step); // the one that it opened on, however the thread moves on
  const schemas = useSchemas(thread.graph_id!);
  const state = useLoad<{ values: Json }>(studio("state", { id: thread.thread_id, step: step.id }));
  const error = schemas.error ?? state.error;
  const place = `${step.source === "open" ? "before" : "after"} step ${step.step}`;
  const next = nodeNames(step.next);
  return (
    <Dialog title={forks ? `Fork ${place}` : `Edit the state ${place}`} onClose={onClose}>
      <p class="muted">
        {forks
          ? `A new branch runs from here${next && `, starting with ${next}`}. Its nodes and effects run again. The present branch is kept.`
          : "The edit becomes a new step, and nothing runs until you continue the thread."}{" "}
        A key that you change gets the value that the form shows.
      </p>
      <Problem error={error} />
      {schemas.data && state.data ? (
        <Update {...props} step={step} schemas={schemas.data} values={state.data.values} />
      ) : (
        !error && <Loading />
      )}
    </Dialog>
  );
}

function Update(props: RewriteProps & { schemas: Schemas; values: Json }) {
  const { thread, step, nodes, forks, schemas, values, onClose } = props;
  const update = useFields(withoutDefaults(schemas.state_schema), "State", false, values);
  const submit = async (data: FormData, _: string, doubt: Doubt) => {
    const changed = changesIn(values, update.read(data, doubt) ?? values);
    const node = String(data.get("node")) || undefined;
    if (changed !== undefined || node) {
      const made = await actions.edit(thread, step.id, changed ?? null, node);
      if (forks) await actions.runFrom(thread, made);
    } else {
      if (!forks) throw new Error("Nothing has been changed.");
      if (!step.next.length) throw new Error("Nothing runs after this step. Fork an earlier one.");
      await actions.run(thread, { checkpoint_id: step.checkpoint_id });
    }
    amend({ step: null });
    onClose();
  };
  return (
    <Form
      focus
      onSubmit={submit}
      buttons={<button class="primary">{forks ? "Fork and run" : "Save"}</button>}
    >
      {update.view}
      <Labelled label="As node" hint="its edges decide what runs next">
        <select name="node">
          <option value="">the one that ran last</option>
          {nodes.map((node) => (
            <option value={node}>{node}</option>
          ))}
        </select>
      </Labelled>
    </Form>
  );
}

/** A key that the state lacks has no value, whatever a new state would start with. */
function withoutDefaults(schema: Schema | null): Schema | null {
  if (!schema?.properties) return schema;
  const fields = Object.entries(schema.properties).map(([key, one]) => [
    key,
    { ...one, default: null },
  ]);
  return { ...schema, properties: Object.fromEntries(fields) };
}

/** The keys that differ, each with its whole new value. */
function changesIn(before: Json, after: Json): Json | undefined {
  if (pretty(before) === pretty(after)) return undefined;
  if (!isObject(before) || !isObject(after)) return after;
  const keys = Object.keys({ ...before, ...after });
  const changed = keys.filter((key) => pretty(before[key]) !== pretty(after[key]));
  const pairs = changed.map((key) => [key, after[key] ?? null]);
  return changed.length ? (Object.fromEntries(pairs) as JsonObject) : undefined;
}

/** For a thread with runs that have not begun, which a plain cancel would drop unseen. */
export function Cancel({ thread, onClose }: { thread: Thread; onClose: () => void }) {
  const queued = thread.runs?.filter((run) => !run.begun) ?? [];
  const running = thread.runs?.find((run) => run.begun);
  const submit = async (_: FormData, run: string) => {
    await (run ? actions.cancelRun(thread, run) : actions.cancel(thread));
    onClose();
  };
  const buttons = (
    <>
      {running && (
        <button class="primary" value={running.id}>
          Stop only the run under way
        </button>
      )}
      <button>Cancel everything</button>
    </>
  );
  return (
    <Dialog title="Cancel" onClose={onClose}>
      <p>Cancelling everything drops {plural(queued.length, "queued run")} for good:</p>
      {queued.map((run) => (
        <p class="notice">{run.says || "A run without a message"}</p>
      ))}
      <Form onSubmit={submit} buttons={buttons} />
    </Dialog>
  );
}

export function Signal({ thread, onClose }: { thread: Thread; onClose: () => void }) {
  const awaited = thread.waits.flatMap((wait) => wait.signal ?? []);
  const submit = async (data: FormData, _: string, doubt: Doubt) => {
    const [name, payload] = [String(data.get("name")), jsonIn("Payload", data, "payload")];
    if (!awaited.includes(name)) {
      const instead = awaited.length ? `, but for “${awaited.join("”, “")}”` : " now";
      doubt(`The thread does not wait for “${name}”${instead}.`);
    }
    await actions.signal(thread, name, payload);
    onClose();
  };
  return (
    <Dialog title="Send a signal" onClose={onClose}>
      <p class="muted">It is kept until the thread takes it with wait_for().</p>
      <Form focus onSubmit={submit} buttons={<button class="primary">Send</button>}>
        <Labelled label="Name">
          <input name="name" required maxLength={128} defaultValue={awaited[0]} />
        </Labelled>
        <Labelled label="Payload" hint="JSON">
          <JsonBox name="payload" example="null" />
        </Labelled>
      </Form>
    </Dialog>
  );
}
