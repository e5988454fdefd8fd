// The dialogs that change a thread: edit or fork it, and send it a signal.
import { useState } from "preact/hooks";
import * as actions from "../actions";
import { nodeNames } from "../format";
import { isObject } from "../json";
import { amend } from "../router";
import type { Json, Schema, Schemas, Step, Thread } from "../types";
import { Dialog, Loading, Problem } from "../ui/parts";
import { Form, JsonBox, Labelled, useFields } from "./Form";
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
  const { data, error } = useSchemas(thread.graph_id!);
  const place = `${step.source === "open" ? "before" : "after"} step ${step.step}`;
  const next = nodeNames(step.next);
  return (
    <Dialog title={forks ? `Fork ${place}` : `Edit the state ${place}`} onClose={onClose}>
      <p class="muted">
        {forks
          ? `A new branch runs from here${next && `, starting with ${next}`}. Its nodes and effects run again. The present branch is kept.`
          : "The edit becomes a new step, and nothing runs until you continue the thread."}{" "}
        What you fill in goes through the reducers, as if a node had returned it.
      </p>
      <Problem error={error} />
      {data ? <Update {...props} step={step} schemas={data} /> : !error && <Loading />}
    </Dialog>
  );
}

function Update(props: RewriteProps & { schemas: Schemas }) {
  const { thread, step, nodes, forks, schemas, onClose } = props;
  const update = useFields(showing(step.values, schemas.state_schema), "Update", false);
  const submit = async (data: FormData) => {
    const values = update.read(data);
    const node = String(data.get("node")) || undefined;
    if (values !== undefined || node) {
      await actions.edit(thread, step.checkpoint_id, values ?? null, node);
      if (forks) await actions.run(thread);
    } else {
      if (!forks) throw new Error("Fill in what is to change.");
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

/** A field that is left empty keeps its value, so that value is its default. */
function showing(values: Json, schema: Schema | null): Schema | null {
  if (!schema?.properties || !isObject(values)) return schema;
  const fields = Object.entries(schema.properties).map(([key, field]) => [
    key,
    { ...field, default: key === "messages" ? null : values[key] },
  ]);
  return { ...schema, properties: Object.fromEntries(fields) };
}

export function Signal({ thread, onClose }: { thread: Thread; onClose: () => void }) {
  const submit = async (data: FormData) => {
    const payload = jsonIn("Payload", String(data.get("payload")));
    await actions.signal(thread, String(data.get("name")), payload);
    onClose();
  };
  const awaited = thread.waits.find((wait) => wait.signal)?.signal ?? "";
  return (
    <Dialog title="Send a signal" onClose={onClose}>
      <p class="muted">It is kept until the thread takes it with wait_for().</p>
      <Form focus onSubmit={submit} buttons={<button class="primary">Send</button>}>
        <Labelled label="Name">
          <input name="name" required maxLength={128} defaultValue={awaited} />
        </Labelled>
        <Labelled label="Payload" hint="JSON">
          <JsonBox name="payload" example="null" />
        </Labelled>
      </Form>
    </Dialog>
  );
}
