// The conventional shapes in which agents ask about tool calls, and the answers that each takes.
import { isObject, textOf } from "../json";
import type { Json, JsonObject, Wait } from "../types";

/** Each of the functions makes a decision, and is absent if the question does not allow it. */
export interface Call {
  tool: string;
  args: Json;
  description?: string;
  approve?: () => Json;
  edit?: (args: Json) => Json;
  refuse?: (reason: string) => Json;
  /** In the tool's place. */
  respond?: (text: string) => Json;
}

export interface Approval {
  calls: Call[];
  answer: (decisions: Json[]) => Json;
}

const alone = ([decision]: Json[]) => decision!;

export function approvalIn({ value, response_schema }: Wait): Approval | undefined {
  const items = Array.isArray(value) ? value : [value];
  if (!items.length || !items.every(isObject)) return undefined;
  if (items.every((item) => isObject(item.action_request))) {
    return { calls: items.map(humanInterrupt), answer: value === items ? (all) => all : alone };
  }
  if (!isObject(value)) return undefined;
  if (value.kind === "approval" && typeof value.tool === "string") {
    return { calls: [agentCall(value)], answer: alone };
  }
  if (value.type === "tool_approval") {
    const allows = (what: string) => JSON.stringify(response_schema).includes(`"const":"${what}"`);
    return { calls: [middlewareCall(value, allows)], answer: alone };
  }
  const { action_requests: requests, review_configs: configs } = value;
  if (!Array.isArray(requests) || !requests.every(isObject) || !Array.isArray(configs))
    return undefined;
  const calls = requests.map((request, n) => {
    const named = configs.filter(isObject).find((one) => one.action_name === request.name);
    const config = configs.length === requests.length ? configs[n] : (named ?? configs[0]);
    const allowed = isObject(config) ? [config.allowed_decisions].flat() : [];
    return middlewareCall(request, (what) => allowed.includes(what));
  });
  return { calls, answer: (decisions) => ({ decisions }) };
}

/** `perdure.agents`. */
const agentCall = (value: JsonObject): Call => ({
  tool: textOf(value.tool),
  args: value.args ?? {},
  approve: () => true,
  edit: (args) => ({ args }),
  refuse: (reason) => (reason ? { approved: false, reason } : false),
});

const only = <T>(allowed: boolean, decide: T) => (allowed ? decide : undefined);

function humanInterrupt({ action_request, config, description }: JsonObject): Call {
  const allows = (what: string) => !isObject(config) || config[`allow_${what}`] !== false;
  const { action = "", args = {} } = action_request as JsonObject;
  const respond = (args: string) => ({ type: "response", args });
  return {
    tool: textOf(action),
    args,
    description: textOf(description),
    approve: only(allows("accept"), () => ({ type: "accept", args: null })),
    edit: only(allows("edit"), (args: Json) => ({ type: "edit", args: { action, args } })),
    refuse: only(allows("ignore"), (reason: string) =>
      reason && allows("respond") ? respond(reason) : { type: "ignore", args: null },
    ),
    respond: only(allows("respond") && !allows("ignore"), respond),
  };
}

/** LangChain's `HumanInTheLoopMiddleware`, which asks about a batch of calls or about each. */
function middlewareCall(request: JsonObject, allows: (what: string) => boolean): Call {
  const { name = "", args = {}, description } = request;
  return {
    tool: textOf(name),
    args,
    // The usual one goes on to repeat the call.
    description: textOf(description).split(`\n\nTool: ${name}\n`)[0],
    approve: only(allows("approve"), () => ({ type: "approve" })),
    edit: only(allows("edit"), (args: Json) => ({ type: "edit", edited_action: { name, args } })),
    refuse: only(allows("reject"), (message: string) => ({
      type: "reject",
      ...(message && { message }),
    })),
    respond: only(allows("respond"), (message: string) => ({ type: "respond", message })),
  };
}
