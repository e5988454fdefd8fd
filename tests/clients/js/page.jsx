// A chat page, as a user of @langchain/react would write it. Its address holds its thread.
import { useMessageMetadata, useStream } from "@langchain/react";
import { useState } from "react";
import { createRoot } from "react-dom/client";

const query = new URLSearchParams(location.search);
const defaultHeaders = { Authorization: "Bearer ann" }; // a new object would make a new client
const human = (content) => ({ messages: [{ type: "human", content }] });

function remember(threadId) {
  query.set("thread", threadId);
  history.replaceState(null, "", `?${query}`);
}

function Message({ stream, message, text }) {
  const forkFrom = useMessageMetadata(stream, message.id)?.parentCheckpointId;
  return (
    <li>
      <span className={message.type}>{message.text}</span>
      <button onClick={() => stream.submit(human(text), { forkFrom })}>Edit</button>
    </li>
  );
}

function Page() {
  const [text, setText] = useState("");
  const stream = useStream({
    apiUrl: query.get("api"),
    assistantId: query.get("assistant"),
    threadId: query.get("thread"),
    onThreadId: remember,
    defaultHeaders,
  });
  return (
    <main>
      <ol>
        {stream.messages.map((message) => (
          <Message key={message.id} {...{ stream, message, text }} />
        ))}
      </ol>
      <p id="calls">{stream.toolCalls.map((call) => `${call.name} ${call.status}`).join()}</p>
      <p id="subgraphs">
        {[...stream.subgraphs.values()].map((one) => `${one.nodeName} ${one.status}`).join()}
      </p>
      <p id="question">{stream.interrupt && JSON.stringify(stream.interrupt.value)}</p>
      <p id="paid">{String(stream.values.paid)}</p>
      <p id="status">{stream.error?.message ?? (stream.isLoading ? "busy" : "idle")}</p>
      <input value={text} onChange={(event) => setText(event.target.value)} />
      <button onClick={() => stream.submit(human(text))}>Send</button>
      <button onClick={() => stream.submit(JSON.parse(text))}>Start</button>
      <button onClick={() => stream.respond(true)}>Approve</button>
      <button onClick={() => stream.stop()}>Stop</button>
    </main>
  );
}

createRoot(document.getElementById("root")).render(<Page />);
