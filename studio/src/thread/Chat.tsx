import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { number } from "../format";
import { Markdown } from "../ui/Markdown";
import { Empty, Long, Some } from "../ui/parts";
import { Value } from "../ui/Value";
import { type Call, dataIn, type Message } from "./messages";
import { type Place, Regenerate, Reword } from "./Rerun";

const LONG = 20_000; // characters

interface Props {
  stored: Message[];
  stream: Message[];
  /** What was said, in runs that have not begun. */
  queued: string[];
  plain: boolean;
  /** Given if turns can be run anew. */
  place?: Place;
}

export function Chat({ stored, stream, queued, plain, place }: Props) {
  const known = new Set(stored.map((message) => message.id));
  const all = [...stored, ...stream.filter((message) => !known.has(message.id))];
  // Counted from the start, so that a new message takes none away from above the reader.
  const [skipped, setSkipped] = useState(Math.max(all.length - 100, 0));
  const first = skipped < all.length ? skipped : Math.max(all.length - 100, 0);
  const shown = all.slice(first);
  const results = pairUp(shown);
  const attached = new Set(results.values());
  const { box, onScroll, holdPlace } = useReadersPlace();
  const showEarlier = () => {
    holdPlace();
    setSkipped(Math.max(first - 2 * shown.length, 0));
  };
  const last = stored.at(-1);
  return (
    <div class="body chat" role="log" tabIndex={0} ref={box} onScroll={onScroll}>
      {!all.length && !queued.length && <Empty title="No messages yet" />}
      {first > 0 && (
        <button class="link more" onClick={showEarlier}>
          Show earlier messages ({number(first)})
        </button>
      )}
      {shown.map(
        (message, index) =>
          !attached.has(message) && (
            <Turn key={first + index} {...{ message, results, plain, place }} />
          ),
      )}
      {place && last?.role === "assistant" && (
        <Regenerate key={place.step} message={last} place={place} />
      )}
      {queued.map((text) => (
        <div class="turn queued" data-role="user">
          <div class="speaker">user · queued</div>
          <div class="said">{text}</div>
        </div>
      ))}
    </div>
  );
}

/** A reader at the end stays at the end. `holdPlace` keeps any other there as text comes above. */
function useReadersPlace() {
  const box = useRef<HTMLDivElement>(null);
  const atEnd = useRef(true);
  const held = useRef<number | undefined>(undefined); // pixels from the end
  const settle = () => {
    const fromEnd = held.current ?? (atEnd.current ? 0 : undefined);
    if (fromEnd !== undefined) box.current?.scrollTo(0, box.current.scrollHeight - fromEnd);
    held.current = undefined;
  };
  useLayoutEffect(settle);
  useLayoutEffect(() => {
    const observer = new ResizeObserver(settle); // a question below takes room away
    observer.observe(box.current!);
    return () => observer.disconnect();
  }, []);
  const onScroll = () => {
    const { scrollHeight, scrollTop, clientHeight } = box.current!;
    atEnd.current = scrollHeight - scrollTop - clientHeight < 40;
  };
  const holdPlace = () => {
    held.current = box.current!.scrollHeight - box.current!.scrollTop;
    atEnd.current = false;
  };
  return { box, onScroll, holdPlace };
}

/** Messages that are no thread's conversation, such as those that a model was sent. */
export function Transcript({ messages }: { messages: Message[] }) {
  return <Some of={messages} show={(message) => <Turn message={message} plain />} />;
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

function Turn(props: { message: Message; results?: Results; plain: boolean; place?: Place }) {
  const { message, results, plain, place } = props;
  const { role, name, text, blocks, calls, partial } = message;
  const [edits, setEdits] = useState(false);
  const isRich = role === "assistant" && !plain && text.length <= LONG;
  return (
    <div class="turn" data-role={role}>
      <div class="speaker">
        {[role || "not a message", name].filter(Boolean).join(" · ")}{" "}
        {place && role === "user" && text && !blocks.length && !edits && (
          <button class="link" aria-label="Edit message" onClick={() => setEdits(true)}>
            Edit
          </button>
        )}
      </div>
      {edits && place ? (
        <Reword message={message} place={place} onClose={() => setEdits(false)} />
      ) : (
        text && (
          <div class={partial ? "said partial" : "said"}>
            {isRich ? <Markdown text={text} /> : <Long text={text} room={LONG} />}
          </div>
        )
      )}
      {blocks.length > 0 && <Value value={role ? blocks : blocks[0]!} depth={role ? 0 : 1} />}
      {calls.map((call) => (
        <CallView call={call} result={results?.get(call)} awaited={!!results} />
      ))}
    </div>
  );
}

function CallView({ call, result, awaited }: { call: Call; result?: Message; awaited: boolean }) {
  return (
    <div class="call">
      <header>
        <code>{call.name}</code>
        {awaited && !result && !call.invalid && <span class="tag wait">no result yet</span>}
        {call.invalid && <span class="tag bad">invalid</span>}
        {result?.failed && <span class="tag bad">failed</span>}
      </header>
      {call.invalid && <p class="muted">{call.invalid}</p>}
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
