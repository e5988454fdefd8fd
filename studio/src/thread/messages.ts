// Finds a conversation in a state, whether it is of LangChain's messages or of plain dicts.
import { isObject, parse } from "../json";
import type { Json, JsonObject } from "../types";

export interface Message {
  id: string;
  role: string;
  name?: string;
  text: string;
  /** Content that is no text, such as an image. It is shown as data, and never fetched. */
  blocks: Json[];
  calls: { id: string; name: string; args: Json }[];
  answers?: string;
  failed: boolean;
  partial: boolean;
}

const ROLES = new Map([
  ["human", "user"],
  ["ai", "assistant"],
  ["AIMessageChunk", "assistant"],
  ["tool", "tool"],
  ["system", "system"],
]);

const text = (value: Json | undefined) => (typeof value === "string" ? value : undefined);

export function messageOf(given: Json): Message | undefined {
  if (!isObject(given) || !("content" in given)) return undefined;
  const role = text(given.role) ?? ROLES.get(text(given.type) ?? "");
  if (!role) return undefined;
  const parts = Array.isArray(given.content) ? given.content : [given.content ?? ""];
  const said = (part: Json) => text(isObject(part) && part.type === "text" ? part.text : part);
  const calls = Array.isArray(given.tool_calls) ? given.tool_calls.filter(isObject) : [];
  return {
    id: text(given.id) ?? "",
    role,
    name: text(given.name),
    text: parts.map(said).join(""),
    blocks: parts.filter(
      (part) => said(part) === undefined && !(isObject(part) && part.type === "tool_use"),
    ),
    calls: calls.map(callOf).filter((call) => call.name),
    answers: text(given.tool_call_id),
    failed: given.status === "error",
    partial: given.type === "AIMessageChunk",
  };
}

function callOf(call: JsonObject) {
  const { name, args, arguments: written } = isObject(call.function) ? call.function : call;
  return {
    id: text(call.id) ?? "",
    name: text(name) ?? "",
    args: args ?? dataIn(text(written) ?? "{}"),
  };
}

/** Tools often answer with JSON in a string. */
export function dataIn(written: string): Json {
  try {
    return /^\s*[[{]/.test(written) ? parse(written) : written;
  } catch {
    return written;
  }
}

export function conversationIn(values: Json | undefined): Message[] {
  const lists = isObject(values) ? [values.messages, ...Object.values(values)] : [values];
  const found = lists.find((list) => Array.isArray(list) && messageOf(list.at(-1) ?? null));
  return Array.isArray(found) ? found.flatMap((one) => messageOf(one) ?? []) : [];
}
