// Which control a JSON Schema gets, what it starts with, and how its text becomes the value again.
import { isObject, parse, pretty } from "../json";
import type { Json, JsonObject, Schema } from "../types";

export type Control = {
  name: string;
  label: string;
  /** As a validation error names it. */
  path: string;
  schema: Schema;
  required: boolean;
  nullable: boolean;
  /** What it gives as long as it is left alone, and the text that shows that. */
  value?: Json;
  text: string;
  /** Whether the value has this key though the schema does not. */
  stray?: boolean;
} & (
  | { kind: "group"; fields: Control[] }
  | { kind: "choice"; choices: Json[] }
  | { kind: "text" | "number" | "message" | "json" }
);

const MAX_DEPTH = 3; // a schema may refer to itself

export function controlOf(root: Schema, label: string, required: boolean, value?: Json): Control {
  /** Follows references, and takes `X | None` for `X`. */
  function resolve(given: Schema, room = 8): Schema {
    const { $ref, anyOf, ...own } = given;
    const options = anyOf?.filter((option) => option.type !== "null");
    const inner = $ref
      ? root.$defs?.[$ref.split("/").at(-1)!]
      : options?.length === 1 && options[0];
    return inner && room ? { ...resolve(inner, room - 1), ...own } : given;
  }

  function build(given: Schema, path: string[], needed: boolean, value?: Json): Control {
    const schema = resolve(given);
    const nullable = !!given.anyOf?.some((option) => option.type === "null");
    const base = {
      name: JSON.stringify([label, ...path]),
      label: path.at(-1) ?? label,
      path: path.join("."),
      schema,
      required: needed && !nullable,
      nullable,
      value: value === undefined && needed && nullable ? null : value,
    };
    const known = schema.properties ?? {};
    if (!Object.keys(known).length || path.length >= MAX_DEPTH || !isObject(value ?? {})) {
      return { ...base, ...leafOf(schema, base.path, value ?? undefined) };
    }
    // To change one field of a default is to give all of them.
    const start = [value, schema.default].find(isObject) ?? {};
    const fields = Object.keys({ ...known, ...start }).map((key) => {
      const isNeeded = base.required && !!schema.required?.includes(key);
      const own = Object.hasOwn(start, key) ? start[key] : undefined;
      const stray = !Object.hasOwn(known, key) && !schema.additionalProperties;
      return { ...build(known[key] ?? {}, [...path, key], isNeeded, own), stray };
    });
    return { ...base, kind: "group", fields, text: "" };
  }

  return build(root, [], required, value);
}

/** A value that the usual control cannot show is shown as JSON. */
function leafOf(schema: Schema, path: string, value?: Json) {
  const json = value === undefined ? "" : pretty(value);
  const choices = choicesOf(schema);
  const chosen = choices?.findIndex((choice) => pretty(choice) === json) ?? -1;
  if (choices && (!json || chosen >= 0)) {
    return { kind: "choice", choices, text: json && String(chosen) } as const;
  }
  const isText = schema.type === "string" || (path === "prompt" && !schema.type);
  const isNumber = schema.type === "number" || schema.type === "integer";
  const said = Array.isArray(value) && isObject(value[0]) ? value[0].content : undefined;
  if (isText && typeof (value ?? "") === "string") {
    return { kind: "text", text: String(value ?? "").replace(/\r\n?/g, "\n") } as const;
  }
  if (isNumber && /^(-?\d|$)/.test(json)) return { kind: "number", text: json } as const;
  if (path === "messages" && (!json || json === pretty(saying(String(said))))) {
    return { kind: "message", text: String(said ?? "") } as const;
  }
  return { kind: "json", text: json } as const;
}

function choicesOf(schema: Schema): Json[] | undefined {
  if (schema.const !== undefined) return [schema.const];
  return schema.enum ?? (schema.type === "boolean" ? [true, false] : undefined);
}

export const saying = (content: string): Json[] => [{ role: "user", content }];

const isChanged = (control: Control, form: FormData): boolean =>
  control.kind === "group"
    ? control.fields.some((field) => isChanged(field, form))
    : form.get(control.name) !== control.text;

/** Throws if a field's JSON is malformed. */
export function valueOf(control: Control, form: FormData): Json | undefined {
  const isGroup = control.kind === "group";
  if (!isChanged(control, form) && !(isGroup && control.required)) return control.value;
  if (isGroup) {
    const pairs = control.fields.map((field) => [field.label, valueOf(field, form)] as const);
    return Object.fromEntries(pairs.filter(([, value]) => value !== undefined)) as JsonObject;
  }
  const text = String(form.get(control.name) ?? "");
  if (!text && control.nullable) return null;
  if (control.kind === "text") return text;
  if (!text.trim()) return undefined;
  if (control.kind === "choice") return control.choices[Number(text)];
  if (control.kind === "message") return saying(text);
  // A number box also takes "007" and ".5", which are no JSON.
  if (control.kind === "number" && !/^-?(0|[1-9]\d*)(\.\d+)?$/.test(text)) return Number(text);
  return jsonIn(control.label, form, control.name);
}

/** The paths of the keys that the schema does not have. */
export const straysIn = (control: Control): string[] =>
  control.stray ? [control.path] : control.kind === "group" ? control.fields.flatMap(straysIn) : [];

/** An error in the form's field of that name. */
export class FieldError extends Error {
  constructor(
    readonly field: string,
    message: string,
  ) {
    super(message);
  }
}

/** An empty box is null. */
export function jsonIn(label: string, form: FormData, name: string): Json {
  try {
    return parse(String(form.get(name) ?? "").trim() || "null");
  } catch (error) {
    throw new FieldError(name, `${label} is not valid JSON: ${(error as Error).message}`);
  }
}
