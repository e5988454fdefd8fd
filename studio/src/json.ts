import type { Json, JsonObject } from "./types";

const { rawJSON } = JSON as { rawJSON?: (text: string) => unknown };

/** A number that JavaScript would write differently than Python did: 2.0, or a long integer. */
class Exact extends Number {
  constructor(readonly source: string) {
    super(source);
  }

  toJSON() {
    return rawJSON!(this.source);
  }
}

/** Where the browser can, numbers are shown and sent back as they came. */
export function parse(text: string): Json {
  // A reviver is many times slower, so a text that needs none gets none.
  if (!rawJSON || !/(^|[\s:,[])-?(\d{16}|\d+\.0\b)/.test(text)) return JSON.parse(text);
  return JSON.parse(text, (_, value, context?: { source?: string }) =>
    typeof value === "number" && /^-?(\d{16,}|\d+\.0)$/.test(context!.source!)
      ? new Exact(context!.source!)
      : value,
  );
}

export function isObject(value: unknown): value is JsonObject {
  return typeof value === "object" && !!value && !Array.isArray(value) && !(value instanceof Exact);
}

export const textOf = (value: Json | undefined) => (typeof value === "string" ? value : "");

export const pretty = (value: unknown) => JSON.stringify(value, null, 2);

/** A value in a line of at most `room` characters, without walking all of a large one. */
export function glance(value: Json, room = 120): string {
  if (!Array.isArray(value) && !isObject(value)) {
    return clip(JSON.stringify(typeof value === "string" ? clip(value, room) : value), room);
  }
  let text = "";
  for (const [key, inner] of Array.isArray(value) ? value.entries() : fieldsOf(value)) {
    if (text.length >= room) break;
    text += `${text && ", "}${typeof key === "string" ? `${key}: ` : ""}`;
    text += glance(inner, Math.max(room - text.length, 0));
  }
  return clip(Array.isArray(value) ? `[${text}]` : `{${text}}`, room);
}

export const clip = (text: string, room: number) =>
  text.length > room ? `${text.slice(0, room)}…` : text;

/** An object's fields, without the name of the class that it was stored from. */
export const fieldsOf = (value: JsonObject) =>
  Object.entries(value).filter(([key]) => key !== "__type__");

export const classOf = (value: Json | undefined) =>
  isObject(value) ? textOf(value.__type__).split(/[.:]/).at(-1)! : "";

/** A value as the API takes it back. */
export const withoutClasses = (value: Json): Json =>
  parse(JSON.stringify(value, (key, inner) => (key === "__type__" ? undefined : inner)));
