import type { ComponentChildren } from "preact";
import { useEffect, useRef, useState } from "preact/hooks";
import { useAction } from "../hooks";
import { clip, glance, pretty } from "../json";
import type { Json, Schema } from "../types";
import { type Parent, Problem } from "../ui/parts";
import { type Control, controlOf, FieldError, jsonIn, straysIn, valueOf } from "./schema";

/** Stops the form with a warning, unless that was shown for just what the form holds now. */
export type Doubt = (warning: string) => void;

interface FormProps extends Parent {
  /** `choice` is the value of the button that was pressed. */
  onSubmit: (data: FormData, choice: string, doubt: Doubt) => unknown;
  buttons: ComponentChildren;
  focus?: boolean;
  class?: string;
}

/** Keeps what was typed if the server says no. Ctrl+Enter presses the first button. */
export function Form({ onSubmit, buttons, focus, children, class: look }: FormProps) {
  const { busy, error, perform } = useAction();
  const form = useRef<HTMLFormElement>(null);
  const warned = useRef(new Set<string>()).current;
  useEffect(() => {
    if (focus) form.current!.querySelector<HTMLElement>("textarea, input, select")?.focus();
  }, []);
  const submit = async (choice: string) => {
    const [element, data] = [form.current!, new FormData(form.current!)];
    const doubt: Doubt = (warning) => {
      const occasion = JSON.stringify([warning, choice, ...data]);
      if (warned.has(occasion)) return;
      warned.add(occasion);
      throw new Error(`Not sent yet. ${warning} To go ahead, do it again.`);
    };
    try {
      mark(element);
      await onSubmit(data, choice, doubt);
      warned.clear();
    } catch (error) {
      mark(element, error as Error);
      throw error;
    }
  };
  return (
    <form
      ref={form}
      class={look}
      aria-busy={busy}
      onSubmit={(event) => {
        event.preventDefault();
        perform(() => submit((event.submitter as HTMLButtonElement | null)?.value ?? ""));
      }}
      onInput={(event) => ((event.target as Element).ariaInvalid = null)}
      onKeyDown={(event) => {
        if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
        event.preventDefault();
        form.current!.querySelector<HTMLElement>(".buttons button")?.click();
      }}
    >
      {children}
      <Problem error={error?.replace(FOR_PROGRAMMERS, "")} />
      <div class="buttons">{buttons}</div>
    </form>
  );
}

// What pydantic adds to each fault.
const FOR_PROGRAMMERS = / \[type=\w+, input_value=.*\]$|\n +For further information visit .*/gm;

/** Marks the fields that an error is about. Pydantic puts the path of each on a line of its own. */
function mark(form: HTMLFormElement, error?: Error) {
  const lines = error?.message.split("\n") ?? [];
  for (const field of form.querySelectorAll<HTMLInputElement>("[name]")) {
    const { path } = field.dataset;
    const isMeant =
      (error instanceof FieldError && error.field === field.name) ||
      (path && lines.some((line) => `${line}.`.startsWith(`${path}.`)));
    field.ariaInvalid = isMeant ? "true" : null;
  }
  form.querySelector<HTMLElement>("[aria-invalid]")?.focus();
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
  path?: string;
}

export function JsonBox(props: JsonBoxProps) {
  const text = props.value === undefined ? "" : pretty(props.value);
  return (
    <textarea
      class="code"
      name={props.name}
      data-path={props.path}
      rows={Math.min(text.split("\n").length, 12)}
      spellcheck={false}
      required={props.required}
      placeholder={props.example}
      defaultValue={text}
    />
  );
}

/**
 * Fields made from a schema, which start from `initial` and can be switched to one box of JSON;
 * and how to read them.
 */
export function useFields(
  schema: Schema | null | undefined,
  label: string,
  required: boolean,
  initial?: Json,
) {
  const [{ value, asJson, problem }, set] = useState({
    value: initial,
    asJson: false,
    problem: "",
  });
  const controlFor = (value?: Json) => controlOf(schema ?? {}, label, required, value);
  const control = controlFor(value);
  const present = (data: FormData): Json | undefined => {
    if (!asJson) return valueOf(control, data);
    return String(data.get(label)).trim() ? jsonIn(label, data, label) : undefined;
  };
  const toggle = (form: HTMLFormElement) => {
    try {
      set({ value: present(new FormData(form)), asJson: !asJson, problem: "" });
    } catch (error) {
      set({ value, asJson, problem: (error as Error).message });
      mark(form, error as Error);
    }
  };
  const read = (data: FormData, doubt: Doubt) => {
    const [given, old] = [present(data), straysIn(controlFor(initial))];
    const strays = straysIn(controlFor(given)).filter((path) => !old.includes(path));
    if (strays.length) doubt(`${label} has no key ${strays.join(", ")}. Is it misspelt?`);
    return given;
  };
  const inputs = control.kind === "group" ? control.fields : [control];
  const view = (
    <div class="modes">
      <fieldset class="fields" key={asJson}>
        {asJson ? (
          <Labelled label={label} hint="JSON">
            <JsonBox name={label} value={value} required={required} />
          </Labelled>
        ) : (
          inputs.map((field) => <Input key={field.name} control={field} />)
        )}
        <Problem error={problem} />
      </fieldset>
      {(asJson || control.kind !== "json") && (
        <button type="button" class="link mode" onClick={(e) => toggle(e.currentTarget.form!)}>
          {asJson ? "Use the form" : "Write JSON"}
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
  const about =
    kind === "json" ? "JSON" : kind === "message" ? "a new one, from the user" : schema.format;
  const hint = [schema.description, about, control.required && "required"].filter(Boolean);
  return (
    <Labelled label={label} hint={hint.join(" · ")}>
      <Box control={control} />
    </Labelled>
  );
}

function Box({ control }: { control: Control }) {
  const { name, required, schema, path, text } = control;
  const shown = (value: Json) => (typeof value === "string" ? value : glance(value));
  const usual = schema.default ?? null;
  const placeholder = usual === null ? undefined : clip(shown(usual), 60);
  const own = { name, required, "data-path": path };
  switch (control.kind) {
    case "choice":
      return (
        <select {...own}>
          <option value="">{placeholder && `(${placeholder})`}</option>
          {control.choices.map((choice, index) => (
            <option value={index} selected={text === String(index)}>
              {shown(choice)}
            </option>
          ))}
        </select>
      );
    case "number": {
      const limits = { min: schema.minimum, max: schema.maximum };
      const step = schema.type === "integer" ? 1 : "any";
      return (
        <input type="number" defaultValue={text} {...{ ...own, placeholder, step, ...limits }} />
      );
    }
    case "json": {
      const example = placeholder ?? (schema.type === "array" ? "[]" : undefined);
      return <JsonBox {...{ name, required, example, path }} value={control.value ?? undefined} />;
    }
    default: {
      const rows = control.kind === "message" ? 3 : 1;
      return <textarea defaultValue={text} {...{ ...own, rows, placeholder }} />;
    }
  }
}
