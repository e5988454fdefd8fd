// The form that decides tool calls: all of them alike, or each by itself.
import { useState } from "preact/hooks";
import { isObject, pretty } from "../json";
import type { Json } from "../types";
import type { Approval, Call } from "./approvals";
import { type Doubt, Form, JsonBox, Labelled } from "./Form";
import { jsonIn } from "./schema";

const CHOICES = { approve: "Approve", edit: "Edit", refuse: "Refuse", respond: "Respond" };
const SENDS = { ...CHOICES, edit: "Approve as edited", each: "Send decisions" };

type Choice = keyof typeof CHOICES;

const choicesFor = (calls: Call[]) =>
  (Object.keys(CHOICES) as Choice[]).filter((choice) => calls.every((call) => call[choice]));

export function Review({
  approval,
  reply,
}: {
  approval: Approval;
  reply: (answer: Json) => unknown;
}) {
  const { calls, answer } = approval;
  const [mode, setMode] = useState<Choice | "each">("approve");
  const several = calls.length > 1;
  const submit = (data: FormData, _: string, doubt: Doubt) => {
    const decide = (call: Call, n: number) =>
      mode === "each"
        ? decision(call, data.get(`choice${n}`) as Choice, data, `given${n}`, doubt)
        : decision(call, mode, data, "given", doubt);
    return reply(answer(calls.map(decide)));
  };
  const to = (next: typeof mode, label: string) => (
    <button key={label} type="button" onClick={() => setMode(next)}>
      {label}
    </button>
  );
  const offer = (choice: Choice) => {
    const label = CHOICES[choice] + (several ? " all" : "");
    if (choice === "approve") return <button class="primary">{label}</button>;
    return (!several || choice === "refuse") && to(choice, `${label}…`);
  };
  const buttons =
    mode === "approve"
      ? [...choicesFor(calls).map(offer), several && to("each", "Decide each…")]
      : [<button class="primary">{SENDS[mode]}</button>, to("approve", "Back")];
  return (
    <Form key={mode} focus={mode !== "approve"} onSubmit={submit} buttons={buttons}>
      {mode === "each" ? (
        calls.map((call, n) => <Decision call={call} n={n} />)
      ) : (
        <Given call={calls[0]!} choice={mode} name="given" />
      )}
    </Form>
  );
}

function Decision({ call, n }: { call: Call; n: number }) {
  const [choice, setChoice] = useState<Choice>();
  return (
    <fieldset>
      <Labelled label={`${n + 1}. ${call.tool}`}>
        <select
          name={`choice${n}`}
          required
          onChange={(event) => setChoice(event.currentTarget.value as Choice)}
        >
          <option value="" />
          {choicesFor([call]).map((one) => (
            <option value={one}>{CHOICES[one]}</option>
          ))}
        </select>
      </Labelled>
      <Given key={choice} call={call} choice={choice} name={`given${n}`} />
    </fieldset>
  );
}

/** What a choice needs beside itself. */
function Given({ call, choice, name }: { call: Call; choice?: Choice; name: string }) {
  return choice === "edit" ? (
    <Labelled label={`Arguments of ${call.tool}`} hint="JSON">
      <JsonBox name={name} value={call.args} required />
    </Labelled>
  ) : choice === "refuse" ? (
    <Labelled label="Reason" hint="for the model">
      <input name={name} />
    </Labelled>
  ) : choice === "respond" ? (
    <Labelled label="Response" hint="the model gets it, and the tool is not called">
      <textarea name={name} rows={1} required />
    </Labelled>
  ) : null;
}

function decision(call: Call, choice: Choice, data: FormData, name: string, doubt: Doubt): Json {
  if (choice === "approve") return call.approve!();
  if (choice !== "edit") return call[choice]!(String(data.get(name)).trim());
  const args = jsonIn(call.tool, data, name);
  const keysOf = (value: Json) => (isObject(value) ? Object.keys(value) : []);
  const added = keysOf(args).filter((key) => !keysOf(call.args).includes(key));
  if (added.length) doubt(`The call had no argument ${added.join(", ")}. Is it misspelt?`);
  return pretty(args) === pretty(call.args) && call.approve ? call.approve() : call.edit!(args);
}
