// News of an action whose form is gone. Good news leaves by itself, and bad news stays.
import { useState } from "preact/hooks";
import { useEvent } from "../hooks";
import { threadLink } from "../router";

const SHOWN = 6000; // milliseconds

interface Toast {
  tone: "ok" | "bad";
  text: string;
  thread?: string;
}

export const toast = (detail: Toast) => dispatchEvent(new CustomEvent("toast", { detail }));

export function Toasts() {
  const [all, setAll] = useState<Toast[]>([]);
  const remove = (toast: Toast) => setAll((all) => all.filter((one) => one !== toast));
  useEvent<CustomEvent<Toast>>("toast", ({ detail }) => {
    setAll((all) => [...all, detail]);
    if (detail.tone === "ok") setTimeout(remove, SHOWN, detail);
  });
  return (
    <div class="toasts" role="status">
      {all.map((one) => (
        <p class={`notice ${one.tone}`} role={one.tone === "bad" ? "alert" : undefined}>
          {one.text}{" "}
          {one.tone === "bad" && one.thread && <a href={threadLink(one.thread)}>Open the thread</a>}{" "}
          {one.tone === "bad" && (
            <button class="link" onClick={() => remove(one)}>
              Dismiss
            </button>
          )}
        </p>
      ))}
    </div>
  );
}
