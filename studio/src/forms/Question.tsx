// One thing that a thread waits for, with the form that ends the wait.
import { useRef, useState } from "preact/hooks";
import * as actions from "../actions";
import { dollars, number } from "../format";
import { useAbout, useEvent } from "../hooks";
import { glance, isObject } from "../json";
import type { Asker, Json, JsonObject, Schema, Wait } from "../types";
import { Long, type Parent, Time } from "../ui/parts";
import { Value } from "../ui/Value";
import { type Approval, approvalIn } from "./approvals";
import { Form, JsonBox, Labelled, useFields } from "./Form";
import { jsonIn } from "./schema";

type Reply = (answer: Json) => Promise<unknown>;

/** In a few words. */
export function subjectOf(wait: Wait): string {
  const { kind, value, signal } = wait;
  const fields = isObject(value) ? value : {};
  if (kind === "sleep") return "Sleeps";
  if (kind === "signal") return `Waits for signal ${signal}`;
  if (kind === "budget") return `Budget of ${fields.limit} is spent`;
  if (kind === "unknown_outcome") return `Did ${fields.effect} take place?`;
  const calls = approvalIn(wait)?.calls;
  if (calls) return `Approve ${calls.map((call) => call.tool).join(", ")}?`;
  const said = [value, fields.question, fields.message].find((one) => typeof one === "string");
  return (said as string | undefined) ?? glance(value);
}

/** `waits`, and those that have gone while their answer is tried or its refusal is shown. */
export function useOpen<W extends Wait>(waits: W[] = []): W[] {
  const shown = useRef<W[]>([]);
  const [, redraw] = useState({});
  useEvent("refresh", () => redraw({}));
  const isKept = ({ id }: W) => actions.answering.has(id) && !waits.some((one) => one.id === id);
  return (shown.current = [...waits, ...shown.current.filter(isKept)]);
}

export function Question({ wait, thread, children }: Parent & { wait: Wait; thread: Asker }) {
  const { read_only, user } = useAbout();
  const excluded = wait.allowed && !wait.allowed.includes(user!);
  const hindrance = wait.over
    ? "It has expired, so the thread goes on without an answer."
    : read_only || !thread.graph_id
      ? "To answer here, start Studio with this thread's graph."
      : excluded && `Only ${wait.allowed!.join(", ")} may answer.`;
  return (
    <article class="question" tabIndex={-1}>
      <header>
        <h3>
          <Long text={subjectOf(wait)} room={600} />
        </h3>
        {wait.until && (
          <span class={`tag ${wait.over ? "bad" : "wait"}`}>
            {wait.over ? "expired" : "expires"} <Time at={wait.until} />
          </span>
        )}
      </header>
      {children}
      <Particulars wait={wait} />
      {hindrance ? <p class="muted">{hindrance}</p> : <Answer wait={wait} thread={thread} />}
    </article>
  );
}

function Particulars({ wait }: { wait: Wait }) {
  const { kind, value } = wait;
  if (typeof value === "string") return null;
  const { limit, used, args, key, question, message } = isObject(value)
    ? value
    : ({} as JsonObject);
  if (kind === "budget") {
    return <p>Used so far: {limit === "cost" ? dollars(Number(used)) : number(Number(used))}.</p>;
  }
  if (kind === "unknown_outcome") {
    return (
      <>
        <p>The effect was begun, but its end was not recorded. Look it up by its key.</p>
        <Value value={{ key: key!, args: args! }} />
      </>
    );
  }
  const calls = approvalIn(wait)?.calls;
  if (calls) {
    return (
      <>
        {calls.map(({ tool, args, description }) => (
          <>
            {description && <p>{description}</p>}
            <Value value={calls.length > 1 ? { [tool]: args } : args} depth={3} />
          </>
        ))}
      </>
    );
  }
  if (!isObject(value)) return <Value value={value} />;
  const shown =
    typeof question === "string" ? "question" : typeof message === "string" && "message";
  const rest = Object.entries(value).filter(([name]) => name !== shown);
  return rest.length ? <Value value={Object.fromEntries(rest)} depth={2} /> : null;
}

function Answer({ wait, thread }: { wait: Wait; thread: Asker }) {
  const reply: Reply = (answer) => actions.answer(thread, wait.id, answer);
  const approval = approvalIn(wait);
  if (wait.kind === "budget") return <Raise thread={thread} spent={wait.value as JsonObject} />;
  if (wait.kind === "unknown_outcome") return <Outcome reply={reply} />;
  if (approval) return <Review approval={approval} reply={reply} />;
  const schema = wait.response_schema;
  if (schema && schema.type !== "boolean") return <Typed schema={schema} reply={reply} />;
  return <Untyped reply={reply} onlyYesOrNo={!!schema} />;
}

function Typed({ schema, reply }: { schema: Schema; reply: Reply }) {
  const fields = useFields(schema, "Answer", true);
  return (
    <Form
      onSubmit={(data) => reply(fields.read(data) ?? null)}
      buttons={<button class="primary">Send answer</button>}
    >
      {fields.view}
    </Form>
  );
}

function Untyped({ reply, onlyYesOrNo }: { reply: Reply; onlyYesOrNo: boolean }) {
  const [writes, setWrites] = useState(false);
  if (writes) return <Typed schema={{ type: "string" }} reply={reply} />;
  const buttons = (
    <>
      <button class="primary" value="yes" title="Answers true">
        Approve
      </button>
      <button title="Answers false">Refuse</button>
      {!onlyYesOrNo && (
        <button type="button" class="quiet" onClick={() => setWrites(true)}>
          Write an answer
        </button>
      )}
    </>
  );
  return <Form onSubmit={(_, choice) => reply(choice === "yes")} buttons={buttons} />;
}

function Review({ approval, reply }: { approval: Approval; reply: Reply }) {
  const { calls, approve, refuse, editable } = approval;
  const [mode, setMode] = useState<"edit" | "refuse" | null>(null);
  const submit = (data: FormData) => {
    if (mode === "refuse") return reply(refuse!(String(data.get("reason")).trim()));
    const edited = () => calls.map(({ tool }, n) => jsonIn(tool, String(data.get(`call${n}`))));
    return reply(approve!(mode === "edit" ? edited() : undefined));
  };
  const to = (next: typeof mode, label: string) => (
    <button key={label} type="button" onClick={() => setMode(next)}>
      {label}
    </button>
  );
  const buttons = mode
    ? [
        <button class="primary">{mode === "edit" ? "Approve as edited" : "Refuse"}</button>,
        to(null, "Back"),
      ]
    : [
        approve && <button class="primary">Approve</button>,
        editable && to("edit", "Edit…"),
        refuse && to("refuse", "Refuse…"),
      ];
  return (
    <Form key={mode} focus={!!mode} onSubmit={submit} buttons={buttons}>
      {mode === "refuse" && (
        <Labelled label="Reason" hint="for the model">
          <input name="reason" />
        </Labelled>
      )}
      {mode === "edit" &&
        calls.map(({ tool, args }, n) => (
          <Labelled label={`Arguments of ${tool}`} hint="JSON">
            <JsonBox name={`call${n}`} value={args} required />
          </Labelled>
        ))}
    </Form>
  );
}

function Outcome({ reply }: { reply: Reply }) {
  const submit = (data: FormData, choice: string) =>
    choice === "retry"
      ? reply({ retry: true })
      : reply({ result: jsonIn("Its result", String(data.get("result")).trim() || "null") });
  const buttons = (
    <>
      <button class="primary">It took place</button>
      <button value="retry">Call it again</button>
    </>
  );
  return (
    <Form onSubmit={submit} buttons={buttons}>
      <Labelled label="Its result" hint="JSON, if it took place">
        <JsonBox name="result" example="null" />
      </Labelled>
    </Form>
  );
}

function Raise({ thread, spent }: { thread: Asker; spent: JsonObject }) {
  const [limit, used] = [String(spent.limit), Number(spent.used)];
  const twice = limit === "cost" ? Math.ceil(used * 200) / 100 : Math.ceil(used * 2);
  const submit = (data: FormData) => actions.raise(thread, limit, Number(data.get("limit")));
  return (
    <Form onSubmit={submit} buttons={<button class="primary">Raise and continue</button>}>
      <Labelled label={`New limit of ${limit}`} hint={limit === "cost" ? "dollars" : undefined}>
        <input
          name="limit"
          type="number"
          required
          min={0}
          step={limit === "cost" || limit === "seconds" ? "any" : 1}
          defaultValue={twice || 1}
        />
      </Labelled>
    </Form>
  );
}
