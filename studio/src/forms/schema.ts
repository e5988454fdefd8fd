// Which control a JSON Schema gets, and how a form's text becomes the value again.
import { parse } from "../json";
import type { Json, JsonObject, Schema } from "../types";

export type Control = { name: string; label: string; schema: Schema; required: boolean } & (
  | { kind: "group"; fields: Control[] }
  | { kind: "choice"; choices: Json[] }
  | { kind: "text" | "number" | "message" | "json" }
);

const MAX_DEPTH = 3; // a schema may refer to itself

export function controlOf(root: Schema, label: string, required: boolean): Control {
  function resolve(given: Schema, room = 8): Schema {
    const { $ref, anyOf, ...own } = given;
    const options = anyOf?.filter((option) => option.type !== "null");
    const inner = $ref
      ? root.$defs?.[$ref.split("/").at(-1)!]
      : options?.length === 1 && options[0];
    return inner && room ? { ...resolve(inner, room - 1), ...own } : given;
  }

  function build(given: Schema, path: string[], required: boolean, needed: boolean): Control {
    const schema = resolve(given ?? {});
    const base = { name: JSON.stringify([label, ...path]), label: path.at(-1) ?? label, schema };
    const fields = Object.entries(schema.properties ?? {});
    const choices = schema.enum ?? (schema.type === "boolean" ? [true, false] : null);
    if (choices) return { ...base, required, kind: "choice", choices };
    if (fields.length && path.length < MAX_DEPTH) {
      const inner = fields.map(([key, field]) => {
        const must = needed && !!schema.required?.includes(key);
        return build(field, [...path, key], must, must);
      });
      return { ...base, required, kind: "group", fields: inner };
    }
    if (schema.type === "string") return { ...base, required, kind: "text" };
    if (schema.type === "number" || schema.type === "integer") {
      return { ...base, required, kind: "number" };
    }
    return { ...base, required, kind: path.join() === "messages" ? "message" : "json" };
  }

  return build(root, [], required, required);
}

/** Undefined for what was left empty. Throws if a field's JSON is malformed. */
export function valueOf(control: Control, form: FormData): Json | undefined {
  if (control.kind === "group") {
    const pairs = control.fields.map((field) => [field.label, valueOf(field, form)] as const);
    const given = pairs.filter(([, value]) => value !== undefined);
    return given.length || control.required ? (Object.fromEntries(given) as JsonObject) : undefined;
  }
  const text = String(form.get(control.name) ?? "");
  if (!text.trim()) return undefined;
  if (control.kind === "choice") return control.choices[Number(text)];
  if (control.kind === "text") return text;
  if (control.kind === "message") return [{ role: "user", content: text }];
  if (control.kind === "number" && !/^-?[1-9]\d*$/.test(text)) return Number(text);
  return jsonIn(control.label, text);
}

export function jsonIn(label: string, text: string): Json {
  try {
    return parse(text);
  } catch (error) {
    throw new Error(`${label} is not valid JSON: ${(error as Error).message}`);
  }
}
