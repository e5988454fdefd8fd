import { useState } from "preact/hooks";
import * as actions from "../actions";
import { path } from "../api";
import { useAbout } from "../hooks";
import { useLoad } from "../load";
import { go, threadLink } from "../router";
import type { Schemas, Thread } from "../types";
import { Dialog, Loading, Problem } from "../ui/parts";
import { Form, Labelled, useFields } from "./Form";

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
      <Problem error={error} />
      {data && fresh ? (
        // Whoever goes through the graphs by arrow key keeps the focus there.
        <Inputs key={graph} {...{ graph, thread, onClose }} schemas={data} focus={!chosen} />
      ) : (
        !error && <Loading />
      )}
    </Dialog>
  );
}

interface InputsProps extends Props {
  graph: string;
  schemas: Schemas;
  focus: boolean;
}

function Inputs({ graph, schemas, thread, focus, onClose }: InputsProps) {
  // A state's schema calls every key required, though an input rarely has them all.
  const input = useFields(schemas.input_schema, "Input", false);
  const context = useFields(schemas.context_schema, "Context", false);
  const submit = async (data: FormData) => {
    const given = schemas.context_schema ? context.read(data) : undefined;
    const order = { input: input.read(data) ?? {}, ...(given ? { context: given } : {}) };
    if (thread) await actions.run(thread, order);
    go(threadLink(thread?.thread_id ?? (await actions.start(graph, order))));
    onClose();
  };
  return (
    <Form focus={focus} onSubmit={submit} buttons={<button class="primary">Start</button>}>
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
