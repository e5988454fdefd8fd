// The box under a chat.
import { useRef } from "preact/hooks";
import * as actions from "../actions";
import { type Doubt, Form } from "../forms/Form";
import { lossBy } from "../forms/NewRun";
import { saying } from "../forms/schema";
import { isObject, withoutClasses } from "../json";
import { refresh } from "../load";
import { amend } from "../router";
import { isLive } from "../standing";
import type { ChatInput, Json, Thread } from "../types";

interface Props {
  thread: Thread;
  input: ChatInput;
  /** The newest state. */
  values?: Json;
  onStop: () => void;
}

export function Composer({ thread, input: { key, adds }, values, onStop }: Props) {
  const box = useRef<HTMLTextAreaElement>(null);
  const live = isLive(thread);
  const submit = async (data: FormData, _: string, doubt: Doubt) => {
    const text = String(data.get("text"));
    if (live || !text.trim()) return;
    const loss = lossBy(thread);
    if (loss) doubt(loss);
    // Without a reducer, the input takes the place of the conversation.
    const earlier =
      !adds && isObject(values) && Array.isArray(values.messages) ? values.messages : [];
    const said = key === "prompt" ? text : withoutClasses([...earlier, ...saying(text)]);
    await actions.run(thread, { input: { [key!]: said } });
    if (box.current?.value === text) box.current.value = "";
    amend({ tab: "chat" });
    await refresh();
  };
  const buttons = live ? (
    <button key="stop" type="button" class="acts" onClick={onStop}>
      Stop
    </button>
  ) : (
    <button class="primary">Send</button>
  );
  return (
    <Form class="composer" focus={!thread.head} onSubmit={submit} buttons={buttons}>
      <textarea
        ref={box}
        name="text"
        rows={1}
        aria-label="Say something"
        placeholder="Say something"
        onKeyDown={(event) => {
          const { key, shiftKey, ctrlKey, metaKey, isComposing, currentTarget } = event;
          if (key === "Escape") currentTarget.blur();
          if (key !== "Enter" || shiftKey || isComposing) return;
          event.preventDefault();
          if (ctrlKey || metaKey) event.stopPropagation(); // or it would press Stop
          currentTarget.form!.requestSubmit();
        }}
      />
    </Form>
  );
}
