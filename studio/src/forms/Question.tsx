// One thing that a thread waits for, with the form that ends the wait.
import { useState } from "preact/hooks";
import * as actions from "../actions";
import { dollars, number } from "../format";
import { useAbout } from "../hooks";
import { glance, isObject, textOf } from "../json";
import type { Asked, Asker, Json, JsonObject, Schema, Wait } from "../types";
import { Long, type Parent, Problem, Time } from "../ui/parts";
import { Value } from "../ui/Value";
import type { Open } from "./answering";
import { type Approval, approvalIn } from "./approvals";
import { Form, JsonBox, Labelled, useFields } from "./Form";
import { jsonIn } from "./schema";

type Reply = Open["reply"];

const fieldsIn = ({ value }: Wait) => (isObject(value) ? value : {});

/** The field that holds the words of a question. */
const wordedIn = (fields: JsonObject) => ["question", "message"].find((key) => textOf(fields[key]));

/** In a few words. */
export function subjectOf(wait: Wait): string {
  const { kind, value, signal } = wait;
  const fields = fieldsIn(wait);
  if (kind === "sleep") return "Sleeps";
  if (kind === "signal") return `Waits for signal ${signal}`;
  if (kind === "children") return "Waits for its children";
  if (kind === "limit") return `Waits for limit ${fields.name}`;
  if (kind === "budget") return `Budget of ${fields.limit} is spent`;
  if (kind === "unknown_outcome") return `Did ${fields.effect} take place?`;
  const calls = approvalIn(wait)?.calls;
  if (calls) return `Approve ${calls.map((call) => call.tool).join(", ")}?`;
  if (value === null || value === "") return "Waits for an answer";
  const worded = wordedIn(fields);
  return textOf(worded ? fields[worded] : value) || glance(value);
}

function hindranceOf({ over, allowed, thread }: Asked, user: string | null): string | undefined {
  if (over) return "It has expired, so the thread goes on without an answer.";
  if (!thread.graph_id && !thread.guest) return "To answer, start Studio with this thread's graph.";
  if (allowed && !allowed.some((one) => one === user))
    return `Only ${allowed.join(", ")} may answer.`;
}

export function Question({ open, children }: Parent & { open: Open }) {
  const { asked: wait, reply, failure } = open;
  const hindrance = hindranceOf(wait, useAbout().user);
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
      {failure !== undefined ? (
        <Problem error={`The run that brought your answer failed: ${failure}`} />
      ) : hindrance ? (
        <p class="muted">{hindrance}</p>
      ) : (
        <Answer wait={wait} reply={reply} />
      )}
    </article>
  );
}

function Particulars({ wait }: { wait: Wait }) {
  const { kind, value } = wait;
  const fields = fieldsIn(wait);
  const { limit, used, args, key } = fields;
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
  if (Array.isArray(value)) return <Value value={value} />;
  const rest = Object.entries(fields).filter(([name]) => name !== wordedIn(fields));
  return rest.length ? <Value value={Object.fromEntries(rest)} depth={2} /> : null;
}

function Answer({ wait, reply }: { wait: Asked; reply: Reply }) {
  const approval = approvalIn(wait);
  if (wait.kind === "budget") {
    return <Raise key={wait.since} thread={wait.thread} spent={fieldsIn(wait)} />;
  }
  if (wait.kind === "unknown_outcome") return <Outcome reply={reply} />;
  if (approval) return <Review approval={approval} reply={reply} />;
  const schema = wait.response_schema;
  if (schema && schema.type !== "boolean") return <Typed schema={schema} reply={reply} />;
  return <Untyped reply={reply} onlyYesOrNo={!!schema} />;
}

/** `onBack` is given if the user chose this form over another. */
function Typed({ schema, reply, onBack }: { schema: Schema; reply: Reply; onBack?: () => void }) {
  const fields = useFields(schema, "Answer", true);
  const buttons = (
    <>
      <button class="primary">Send answer</button>
      {onBack && (
        <button type="button" onClick={onBack}>
          Back
        </button>
      )}
    </>
  );
  return (
    <Form focus={!!onBack} onSubmit={(data) => reply(fields.read(data) ?? null)} buttons={buttons}>
      {fields.view}
    </Form>
  );
}

function Untyped({ reply, onlyYesOrNo }: { reply: Reply; onlyYesOrNo: boolean }) {
  const [writes, setWrites] = useState(false);
  const [doubted, setDoubted] = useState<Json>();
  // To `if interrupt(...)`, the text "no" is a yes, and nothing says that this graph wants text.
  const confirming: Reply = async (answer) => {
    if (typeof answer !== "string" || answer === doubted) return reply(answer);
    setDoubted(answer);
    throw new Error(
      "Not sent yet. A graph that expects yes or no takes any text for yes. " +
        "To say no, go back and press Refuse. If it expects text, send this again.",
    );
  };
  if (writes) {
    return <Typed schema={{ type: "string" }} reply={confirming} onBack={() => setWrites(false)} />;
  }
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
  const { calls, approve, edit, refuse } = approval;
  const [mode, setMode] = useState<"edit" | "refuse" | null>(null);
  const submit = (data: FormData) => {
    if (mode === "refuse") return reply(refuse!(String(data.get("reason")).trim()));
    if (mode === null) return reply(approve!());
    return reply(edit!(calls.map(({ tool }, n) => jsonIn(tool, String(data.get(`call${n}`))))));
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
        edit && to("edit", "Edit…"),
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
      : reply({ result: jsonIn("Its result", String(data.get("result"))) });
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
  const submit = (data: FormData) => actions.raiseBudget(thread, limit, Number(data.get("limit")));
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
