// Finds a conversation in a state: LangChain's messages, tuples, or OpenAI's and Anthropic's dicts.
import { isObject, parse, textOf } from "../json";
import type { Json, JsonObject } from "../types";

export interface Call {
  id: string;
  name: string;
  args: Json;
  /** Why it cannot be made. */
  invalid?: string;
}

export interface Message {
  id: string;
  /** Its place in the stored list. */
  index: number;
  /** Empty for an item that is no message. */
  role: string;
  name: string;
  text: string;
  /** Content that is no text, such as an image. It is shown as data, and never fetched. */
  blocks: Json[];
  calls: Call[];
  /** The id of the call whose result this is. */
  answers: string;
  failed: boolean;
  partial: boolean;
}

const ROLES = new Map([
  ["human", "user"],
  ["ai", "assistant"],
  ["AIMessageChunk", "assistant"],
  ["function_call", "assistant"],
  ["function_call_output", "tool"],
  ...["user", "assistant", "tool", "system", "developer"].map((role) => [role, role] as const),
]);
const TEXTS = ["text", "input_text", "output_text"];
const CALLS = ["tool_use", "tool_call", "function_call"];

const objectsIn = (list?: Json) => (Array.isArray(list) ? list.filter(isObject) : []);
const isOf = (types: string[], part: Json) => isObject(part) && types.includes(textOf(part.type));
const isText = (part: Json) => typeof part === "string" || isOf(TEXTS, part);

export const isChunk = (given: Json) => isObject(given) && given.type === "AIMessageChunk";

/** The fields of what is a message, in whatever form. */
function fieldsOf(given: Json): JsonObject | undefined {
  if (Array.isArray(given) && given.length === 2 && ROLES.has(textOf(given[0]))) {
    return { role: given[0]!, content: given[1]! };
  }
  if (!isObject(given)) return undefined;
  if (given.type === "function_call") return { type: given.type, content: [given] };
  if (given.type === "function_call_output") {
    return { type: given.type, content: given.output ?? "", tool_call_id: given.call_id ?? "" };
  }
  const hasRole = textOf(given.role) || ROLES.has(textOf(given.type));
  return hasRole && ("content" in given || "tool_calls" in given) ? given : undefined;
}

/** An item of a conversation. Anthropic puts the results of several calls into one. */
export function messagesOf(given: Json, index = -1): Message[] {
  const fields = fieldsOf(typeof given === "string" ? ["user", given] : given);
  if (!fields) return [{ ...messageOf({ content: [] }, index), blocks: [given] }];
  const parts = [fields.content ?? []].flat();
  const results = objectsIn(parts).filter((part) => part.type === "tool_result");
  const rest = parts.filter((part) => !isOf(["tool_result"], part));
  const answers = results.map(({ tool_use_id = "", content = "", is_error }) => ({
    role: "tool",
    content,
    tool_call_id: tool_use_id,
    status: is_error ? "error" : "",
  }));
  const own = results.length && !rest.length ? [] : [{ ...fields, content: rest }];
  return [...answers, ...own].map((one) => messageOf(one, index));
}

function messageOf(given: JsonObject, index: number): Message {
  const role = textOf(given.role) || textOf(given.type);
  const parts = [given.content ?? []].flat();
  const texts = parts.filter(isText).map((part) => textOf(isObject(part) ? part.text : part));
  // The calls of a piece of a stream are incomplete, and not invalid.
  const invalid = (isChunk(given) ? [] : objectsIn(given.invalid_tool_calls)).map((call) => ({
    ...callOf(call),
    invalid: textOf(call.error) || "Its arguments cannot be read.",
  }));
  const listed = [...objectsIn(given.tool_calls).map(callOf), ...invalid];
  // LangChain has a provider's calls twice: as they came, and in its own list.
  const inContent = objectsIn(parts).filter((part) => isOf(CALLS, part));
  return {
    id: textOf(given.id),
    index,
    role: ROLES.get(role) ?? role,
    name: textOf(given.name),
    text: texts.filter(Boolean).join(isChunk(given) ? "" : "\n\n"),
    blocks: parts.filter((part) => !isText(part) && !isOf(CALLS, part)),
    calls: (listed.length ? listed : inContent.map(callOf)).filter((c) => c.name || c.invalid),
    answers: textOf(given.tool_call_id),
    failed: given.status === "error",
    partial: isChunk(given) && given.chunk_position !== "last",
  };
}

/** LangChain's, Anthropic's, or OpenAI's with its arguments in a string. */
function callOf(call: JsonObject): Call {
  const { name, args, input, arguments: written } = isObject(call.function) ? call.function : call;
  return {
    id: textOf(call.call_id) || textOf(call.id),
    name: textOf(name),
    args: args ?? input ?? (isObject(written) ? written : dataIn(textOf(written) || "{}")),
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
  const named = isObject(values) ? values.messages : undefined;
  const lists = (isObject(values) ? Object.values(values) : [values]).filter(Array.isArray);
  const found =
    Array.isArray(named) && named.length
      ? named
      : lists.find((list) => fieldsOf(list.at(-1) ?? null));
  return (found ?? []).flatMap(messagesOf);
}

/** An input, with the last message that says `old` saying `text`. Undefined if it has none. */
export function reworded(input: Json, old: string, text: string): Json | undefined {
  const says = (item: Json) => messagesOf(item).some((m) => m.role === "user" && m.text === old);
  for (const key of ["prompt", "messages"]) {
    const given = isObject(input) ? input[key] : undefined;
    if (!isObject(input) || given === undefined) continue;
    const anew = (item: Json) =>
      typeof item === "string" ? text : { role: "user", content: text };
    if (says(given)) return { ...input, [key]: anew(given) };
    const at = Array.isArray(given) ? given.findLastIndex(says) : -1;
    if (Array.isArray(given) && at >= 0)
      return { ...input, [key]: given.with(at, anew(given[at]!)) };
  }
}
