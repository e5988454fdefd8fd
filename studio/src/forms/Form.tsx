import type { ComponentChildren } from "preact";
import { useEffect, useRef, useState } from "preact/hooks";
import { useAction } from "../hooks";
import { clip, glance, pretty } from "../json";
import type { Json, Schema } from "../types";
import { type Parent, Problem } from "../ui/parts";
import { type Control, controlOf, jsonIn, valueOf } from "./schema";

interface FormProps extends Parent {
  /** `choice` is the value of the button that was pressed. */
  onSubmit: (data: FormData, choice: string) => unknown;
  buttons: ComponentChildren;
  focus?: boolean;
}

/** Keeps what was typed if the server says no. Ctrl+Enter presses the first button. */
export function Form({ onSubmit, buttons, focus, children }: FormProps) {
  const { busy, error, perform } = useAction();
  const form = useRef<HTMLFormElement>(null);
  useEffect(() => {
    if (focus) form.current!.querySelector<HTMLElement>("textarea, input, select")?.focus();
  }, []);
  return (
    <form
      ref={form}
      aria-busy={busy}
      onSubmit={(event) => {
        event.preventDefault();
        const choice = (event.submitter as HTMLButtonElement | null)?.value ?? "";
        perform(() => onSubmit(new FormData(form.current!), choice));
      }}
      onKeyDown={(event) => {
        if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
        event.preventDefault();
        form.current!.querySelector<HTMLElement>(".buttons button")?.click();
      }}
    >
      {children}
      <Problem error={error} />
      <div class="buttons">{buttons}</div>
    </form>
  );
}

export function Labelled(props: Parent & { label: string; hint?: string }) {
  return (
    <label class="labelled">
      <span>
        {props.label} {props.hint && <small>{props.hint}</small>}
      </span>
      {props.children}
    </label>
  );
}

interface JsonBoxProps {
  name: string;
  value?: Json;
  required?: boolean;
  example?: string;
}

export function JsonBox(props: JsonBoxProps) {
  const text = props.value === undefined ? "" : pretty(props.value);
  return (
    <textarea
      class="code"
      name={props.name}
      rows={Math.min(text.split("\n").length, 12)}
      spellcheck={false}
      required={props.required}
      placeholder={props.example}
      defaultValue={text}
    />
  );
}

/** Fields made from a schema, which can be switched to one box of JSON; and how to read them. */
export function useFields(schema: Schema | null | undefined, label: string, required: boolean) {
  const [typed, setTyped] = useState<{ value?: Json } | null>(null);
  const control = controlOf(schema ?? {}, label, required);
  const toggle = (form: HTMLFormElement) => {
    try {
      setTyped(typed ? null : { value: valueOf(control, new FormData(form)) });
    } catch {
      setTyped({});
    }
  };
  const read = (data: FormData): Json | undefined => {
    if (!typed) return valueOf(control, data);
    const text = String(data.get(label)).trim();
    return text ? jsonIn(label, text) : undefined;
  };
  const inputs = control.kind === "group" ? control.fields : [control];
  const view = (
    <div class="modes">
      {/* Hidden and not removed, so that a look at the JSON loses nothing. */}
      <fieldset class="fields" hidden={!!typed} disabled={!!typed}>
        {inputs.map((field) => (
          <Input key={field.name} control={field} />
        ))}
      </fieldset>
      {typed && (
        <fieldset class="fields">
          <Labelled label={label} hint="JSON">
            <JsonBox name={label} value={typed.value} required={required} />
          </Labelled>
        </fieldset>
      )}
      {control.kind !== "json" && (
        <button type="button" class="link mode" onClick={(e) => toggle(e.currentTarget.form!)}>
          {typed ? "Use the form" : "Write JSON"}
        </button>
      )}
    </div>
  );
  return { view, read };
}

function Input({ control }: { control: Control }) {
  const { kind, label, schema } = control;
  if (control.kind === "group") {
    return (
      <fieldset>
        <legend>{label}</legend>
        {control.fields.map((field) => (
          <Input key={field.name} control={field} />
        ))}
      </fieldset>
    );
  }
  const about = kind === "json" ? "JSON" : kind === "message" ? "from the user" : schema.format;
  const hint = [schema.description, about, control.required && "required"].filter(Boolean);
  return (
    <Labelled label={label} hint={hint.join(" · ")}>
      <Box control={control} />
    </Labelled>
  );
}

function Box({ control }: { control: Control }) {
  const { name, required, schema } = control;
  const shown = (value: Json) => (typeof value === "string" ? value : glance(value));
  const usual = schema.default ?? null;
  const placeholder = usual === null ? undefined : clip(shown(usual), 60);
  switch (control.kind) {
    case "choice":
      return (
        <select name={name} required={required}>
          <option value="">{placeholder && `(${placeholder})`}</option>
          {control.choices.map((choice, index) => (
            <option value={index}>{shown(choice)}</option>
          ))}
        </select>
      );
    case "number": {
      const limits = { min: schema.minimum, max: schema.maximum };
      const step = schema.type === "integer" ? 1 : "any";
      return <input type="number" {...{ name, required, placeholder, step, ...limits }} />;
    }
    case "json": {
      const example = placeholder ?? (schema.type === "array" ? "[]" : undefined);
      return <JsonBox {...{ name, required, example }} />;
    }
    default:
      return (
        <textarea rows={control.kind === "message" ? 3 : 1} {...{ name, required, placeholder }} />
      );
  }
}
