// Which control a JSON Schema gets, and how a form's text becomes the value again.
import { parse } from "../json";
import type { Json, JsonObject, Schema } from "../types";

export type Control = {
  name: string;
  label: string;
  schema: Schema;
  required: boolean;
  /** What it gives when left empty: null if the value must be given, but may be None. */
  blank?: null;
} & (
  | { kind: "group"; fields: Control[] }
  | { kind: "choice"; choices: Json[] }
  | { kind: "text" | "number" | "message" | "json" }
);

const MAX_DEPTH = 3; // a schema may refer to itself

export function controlOf(root: Schema, label: string, required: boolean): Control {
  /** Follows references, and takes `X | None` for `X`. */
  function resolve(given: Schema, room = 8): Schema {
    const { $ref, anyOf, ...own } = given;
    const options = anyOf?.filter((option) => option.type !== "null");
    const inner = $ref
      ? root.$defs?.[$ref.split("/").at(-1)!]
      : options?.length === 1 && options[0];
    return inner && room ? { ...resolve(inner, room - 1), ...own } : given;
  }

  function build(given: Schema, path: string[], needed: boolean): Control {
    const schema = resolve(given);
    const nullable = !!given.anyOf?.some((option) => option.type === "null");
    const base = {
      name: JSON.stringify([label, ...path]),
      label: path.at(-1) ?? label,
      schema,
      required: needed && !nullable,
      blank: needed && nullable ? null : undefined,
    };
    const choices = choicesOf(schema);
    if (choices) return { ...base, kind: "choice", choices };
    const fields = Object.entries(schema.properties ?? {});
    if (fields.length && path.length < MAX_DEPTH) {
      const inner = fields.map(([key, field]) =>
        build(field ?? {}, [...path, key], base.required && !!schema.required?.includes(key)),
      );
      return { ...base, kind: "group", fields: inner };
    }
    if (schema.type === "string") return { ...base, kind: "text" };
    if (schema.type === "number" || schema.type === "integer") return { ...base, kind: "number" };
    return { ...base, kind: path.join() === "messages" ? "message" : "json" };
  }

  return build(root, [], required);
}

function choicesOf(schema: Schema): Json[] | undefined {
  if (schema.const !== undefined) return [schema.const];
  return schema.enum ?? (schema.type === "boolean" ? [true, false] : undefined);
}

/** Throws if a field's JSON is malformed. */
export function valueOf(control: Control, form: FormData): Json | undefined {
  if (control.kind === "group") {
    const pairs = control.fields.map((field) => [field.label, valueOf(field, form)] as const);
    const given = pairs.filter(([, value]) => value !== undefined);
    if (!given.length && !control.required) return control.blank;
    return Object.fromEntries(given) as JsonObject;
  }
  const text = String(form.get(control.name) ?? "");
  if (!text.trim()) return control.blank;
  if (control.kind === "choice") return control.choices[Number(text)];
  if (control.kind === "text") return text;
  if (control.kind === "message") return [{ role: "user", content: text }];
  // A number box also takes "007" and ".5", which are no JSON.
  if (control.kind === "number" && !/^-?(0|[1-9]\d*)(\.\d+)?$/.test(text)) return Number(text);
  return jsonIn(control.label, text);
}

/** An empty box is null. */
export function jsonIn(label: string, text: string): Json {
  try {
    return parse(text.trim() || "null");
  } catch (error) {
    throw new Error(`${label} is not valid JSON: ${(error as Error).message}`);
  }
}
