// Runs a turn of a conversation anew on a branch of its own: as it was, or with other words.
import * as actions from "../actions";
import { get, studio } from "../api";
import { type Doubt, Form } from "../forms/Form";
import { lossBy } from "../forms/NewRun";
import { amend } from "../router";
import type { Thread, Turn } from "../types";
import { type Message, reworded } from "./messages";

export interface Place {
  thread: Thread;
  step: string;
}

interface Props {
  message: Message;
  place: Place;
}

async function rerun({ message, place: { thread, step } }: Props, doubt: Doubt, text?: string) {
  const query = { id: thread.thread_id, step, index: message.index, message: message.id };
  const { checkpoint_id, input, calls } = await get<Turn>(studio("turn", query));
  const anew = text === undefined ? null : reworded(input, message.text, text);
  if (anew === undefined) throw new Error("This message was no input. Fork from a step instead.");
  const repeats =
    calls.length && `This does not undo ${calls.join(", ")}, which may be called again.`;
  const warning = [repeats, lossBy(thread)].filter(Boolean).join(" ");
  if (warning) doubt(warning);
  await actions.run(thread, { checkpoint_id, ...(anew === null ? {} : { input: anew }) });
  amend({ step: null, tab: "chat" });
}

export function Regenerate(props: Props) {
  return (
    <Form
      onSubmit={(_, __, doubt) => rerun(props, doubt)}
      buttons={<button class="link">Regenerate</button>}
    />
  );
}

export function Reword(props: Props & { onClose: () => void }) {
  const submit = async (data: FormData, _: string, doubt: Doubt) => {
    await rerun(props, doubt, String(data.get("text")));
    props.onClose();
  };
  const buttons = (
    <>
      <button class="primary">Send on a new branch</button>
      <button type="button" onClick={props.onClose}>
        Back
      </button>
    </>
  );
  return (
    <Form focus onSubmit={submit} buttons={buttons}>
      <textarea
        name="text"
        aria-label="Edited message"
        rows={1}
        required
        defaultValue={props.message.text}
      />
    </Form>
  );
}
