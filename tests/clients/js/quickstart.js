// Prints what `threads.stream` of @langchain/langgraph-sdk makes of one run.
import { Client } from "@langchain/langgraph-sdk";

const client = new Client({ apiUrl: process.argv[2], defaultHeaders: { Authorization: "Bearer ann" } });
const thread = client.threads.stream({ assistantId: "chat" });
const [messages, calls] = [thread.messages, thread.toolCalls];
await thread.run.start({ input: { messages: [{ role: "user", content: "weather Oslo" }] } });

const seen = { tokens: [], calls: {} };
for await (const message of messages) {
  for await (const token of message.text) seen.tokens.push(token);
}
for await (const call of calls) seen.calls[call.name] = [call.input, await call.output];
console.log(JSON.stringify({ ...seen, output: (await thread.output).output }));
await thread.close();
