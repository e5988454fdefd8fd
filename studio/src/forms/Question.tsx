// One thing that a thread waits for, with the form that ends the wait.
import { useState } from "preact/hooks";
import * as actions from "../actions";
import { dollars, number } from "../format";
import { useAbout } from "../hooks";
import { clip, glance, isObject, textOf } from "../json";
import type { Asked, Fate, Json, JsonObject, Schema, Wait } from "../types";
import { Long, type Parent, Time } from "../ui/parts";
import { Value } from "../ui/Value";
import { type Open, useReply } from "./answering";
import { approvalIn } from "./approvals";
import { type Doubt, Form, JsonBox, Labelled, useFields } from "./Form";
import { Review } from "./Review";
import { FieldError, jsonIn } from "./schema";

type Replying = ReturnType<typeof useReply>;
type Reply = Replying["reply"];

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
  if (over && thread.cancelled)
    return "It has expired. The thread was cancelled, so it stays here.";
  if (over) return "It has expired, so the thread goes on without an answer.";
  if (!thread.graph_id && !thread.guest) return "To answer, start Studio with this thread's graph.";
  if (allowed && !allowed.some((one) => one === user))
    return `Only ${allowed.join(", ")} may answer.`;
}

export function Question({ open, children }: Parent & { open: Open }) {
  const { asked: wait, held, hold } = open;
  const replying = useReply(open, clip(subjectOf(wait), 80));
  const { accepted, closed } = replying;
  const hindrance = hindranceOf(wait, useAbout().user);
  return (
    <article
      class={closed ? "question closed" : "question"}
      tabIndex={-1}
      onInput={() => held || hold("used")}
    >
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
      {hindrance && <p class="muted">{hindrance}</p>}
      {(!hindrance || held) && <Answer wait={wait} replying={replying} />}
      {accepted && <p class="notice live">Your answer came first. The thread is acting on it.</p>}
      {closed && <Closed fate={closed} onDismiss={() => hold()} />}
    </article>
  );
}

function Closed({ fate: { answer }, onDismiss }: { fate: Fate; onDismiss: () => void }) {
  return (
    <p class="notice wait" role="alert">
      {answer?.source === "resume" ? (
        <>
          {answer.by ?? "Someone else"} answered <code>{glance(answer.answer, 300)}</code>{" "}
          <Time at={answer.at} />.
        </>
      ) : answer ? (
        "It has expired."
      ) : (
        "The thread has moved on without an answer."
      )}{" "}
      No other answer is taken.{" "}
      <button class="link" onClick={onDismiss}>
        Dismiss
      </button>
    </p>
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

function Answer({ wait, replying: { reply, attempt } }: { wait: Asked; replying: Replying }) {
  const approval = approvalIn(wait);
  if (wait.kind === "budget") {
    const raise = (limit: string, amount: number) =>
      attempt(() => actions.raiseBudget(wait.thread, limit, amount));
    return <Raise key={wait.since} spent={fieldsIn(wait)} raise={raise} />;
  }
  if (wait.kind === "unknown_outcome") return <Outcome reply={reply} />;
  if (approval) return <Review approval={approval} reply={reply} />;
  const schema = wait.response_schema;
  if (schema && schema.type !== "boolean") return <Typed schema={schema} reply={reply} />;
  return <Untyped reply={reply} onlyYesOrNo={!!schema} />;
}

interface TypedProps {
  schema: Schema;
  reply: (answer: Json, doubt: Doubt) => unknown;
  /** Given if the user chose this form over another. */
  onBack?: () => void;
}

function Typed({ schema, reply, onBack }: TypedProps) {
  const fields = useFields(schema, "Answer", true);
  const submit = (data: FormData, _: string, doubt: Doubt) =>
    reply(fields.read(data, doubt) ?? null, doubt);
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
    <Form focus={!!onBack} onSubmit={submit} buttons={buttons}>
      {fields.view}
    </Form>
  );
}

function Untyped({ reply, onlyYesOrNo }: { reply: Reply; onlyYesOrNo: boolean }) {
  const [writes, setWrites] = useState(false);
  // To `if interrupt(...)`, the text "no" is a yes, and nothing says that this graph wants text.
  const confirming = (answer: Json, doubt: Doubt) => {
    if (typeof answer === "string") {
      doubt("A graph that expects yes or no takes any text for yes. To say no, press Refuse.");
    }
    return reply(answer);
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

function Outcome({ reply }: { reply: Reply }) {
  const submit = (data: FormData, choice: string) => {
    if (choice === "retry") return reply({ retry: true });
    if (!String(data.get("result")).trim()) {
      throw new FieldError("result", "Give what the effect returned, or null if that is nothing.");
    }
    return reply({ result: jsonIn("Its result", data, "result") });
  };
  const buttons = (
    <>
      <button class="primary">It took place</button>
      <button value="retry">Call it again</button>
    </>
  );
  return (
    <Form onSubmit={submit} buttons={buttons}>
      <Labelled label="Its result" hint="JSON, if it took place">
        <JsonBox name="result" />
      </Labelled>
    </Form>
  );
}

function Raise({
  spent,
  raise,
}: {
  spent: JsonObject;
  raise: (limit: string, to: number) => unknown;
}) {
  const [limit, used] = [String(spent.limit), Number(spent.used)];
  const twice = limit === "cost" ? Math.ceil(used * 200) / 100 : Math.ceil(used * 2);
  const submit = (data: FormData) => raise(limit, Number(data.get("limit")));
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
