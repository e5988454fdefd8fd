import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { number } from "../format";
import { Empty, Long } from "../ui/parts";
import { Value } from "../ui/Value";
import { type Call, dataIn, type Message } from "./messages";

export function Chat({ stored, stream }: { stored: Message[]; stream: Message[] }) {
  const [count, setCount] = useState(100);
  const known = new Set(stored.map((message) => message.id));
  const all = [...stored, ...stream.filter((message) => !known.has(message.id))];
  const shown = all.slice(-count);
  const results = pairUp(shown);
  const attached = new Set(results.values());

  const box = useRef<HTMLDivElement>(null);
  const atEnd = useRef(true);
  useLayoutEffect(() => {
    if (atEnd.current) box.current?.scrollTo(0, box.current.scrollHeight);
  });
  const onScroll = () => {
    const { scrollHeight, scrollTop, clientHeight } = box.current!;
    atEnd.current = scrollHeight - scrollTop - clientHeight < 40;
  };

  if (!all.length) return <Empty title="No messages at this step" />;
  return (
    <div class="body chat" role="log" tabIndex={0} ref={box} onScroll={onScroll}>
      {all.length > count && (
        <button class="link more" onClick={() => setCount(count * 3)}>
          Show earlier messages ({number(all.length - count)})
        </button>
      )}
      {shown.map(
        (message, index) =>
          !attached.has(message) && (
            <Turn key={all.length - shown.length + index} message={message} results={results} />
          ),
      )}
    </div>
  );
}

type Results = Map<Call, Message>;

/** The result of each call. A model may use one id again in a later turn. */
function pairUp(messages: Message[]): Results {
  const results: Results = new Map();
  const open = new Map<string, Call>();
  for (const message of messages) {
    const call = message.answers && open.get(message.answers);
    if (call) results.set(call, message);
    open.delete(message.answers);
    for (const call of message.calls) open.set(call.id, call);
  }
  return results;
}

function Turn({ message, results }: { message: Message; results: Results }) {
  return (
    <div class="turn" data-role={message.role}>
      <div class="speaker">{[message.role, message.name].filter(Boolean).join(" · ")}</div>
      {message.text && (
        <div class={message.partial ? "said partial" : "said"}>
          <Long text={message.text} room={20_000} />
        </div>
      )}
      {message.blocks.length > 0 && <Value value={message.blocks} depth={0} />}
      {message.calls.map((call) => (
        <CallView call={call} result={results.get(call)} />
      ))}
    </div>
  );
}

function CallView({ call, result }: { call: Call; result?: Message }) {
  return (
    <div class="call">
      <header>
        <code>{call.name}</code>
        {!result && <span class="tag wait">no result yet</span>}
        {result?.failed && <span class="tag bad">failed</span>}
      </header>
      <Value value={call.args} />
      {result && (
        <div class="result">
          <Value
            value={result.blocks.length ? [result.text, ...result.blocks] : dataIn(result.text)}
            depth={0}
          />
        </div>
      )}
    </div>
  );
}
