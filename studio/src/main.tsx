import { render } from "preact";
import { useEffect, useState } from "preact/hooks";
import { get, key, studio } from "./api";
import { Form, Labelled } from "./forms/Form";
import { NewRun } from "./forms/NewRun";
import { AboutContext, useAbout, useEvent, useKeys, useLoad } from "./hooks";
import { Inbox, type Questions } from "./Inbox";
import { go, useRoute } from "./router";
import { ThreadScreen } from "./thread/Thread";
import { Threads } from "./Threads";
import type { About } from "./types";
import { Dialog, Empty, Problem } from "./ui/parts";

const KEYS = {
  t: "Threads",
  i: "Inbox",
  n: "New run",
  "/": "Filter threads",
  "j k": "Next and previous thread, question or step",
  "g G": "First and newest step",
  "1 2 3": "A step's details, chat and state",
  f: "Fork from the step",
  e: "Edit the state",
  c: "Compare",
  "Ctrl+Enter": "Send a form",
  "?": "This list",
};

function App() {
  const [locked, setLocked] = useState(false);
  useEvent("unauthorized", () => setLocked(true));
  return locked ? <Unlock onDone={() => setLocked(false)} /> : <Connected />;
}

function Connected() {
  const { data, error } = useLoad<About>(studio("about"));
  if (!data)
    return <main class="screen">{error?.status !== 401 && <Problem error={error} />}</main>;
  return (
    <AboutContext.Provider value={data}>
      <Shell />
    </AboutContext.Provider>
  );
}

function Unlock({ onDone }: { onDone: () => void }) {
  const submit = async (data: FormData) => {
    key.set(String(data.get("key")).trim());
    await get(studio("about")).catch((error) => {
      key.forget();
      throw error.status === 401 ? new Error("The server did not accept that.") : error;
    });
    onDone();
  };
  return (
    <main class="unlock">
      <Brand />
      <Form focus onSubmit={submit} buttons={<button class="primary">Open Studio</button>}>
        <Labelled label="API key or token" hint="kept until this tab closes">
          <input name="key" type="password" required pattern="[ -~]+" autocomplete="off" />
        </Labelled>
      </Form>
    </main>
  );
}

const Brand = () => (
  <a class="brand" href="#/threads">
    <img src="studio/assets/icon.svg" alt="" width={20} height={20} />
    <span>Perdure Studio</span>
  </a>
);

function Shell() {
  const { graphs, read_only, user } = useAbout();
  const { screen, id, query } = useRoute();
  const [dialog, setDialog] = useState<"run" | "keys" | null>(null);
  const [after, every] = screen === "inbox" ? [query.after, 2000] : [null, 5000];
  const inbox = useLoad<Questions>(studio("inbox", { after }), every, screen);
  const waiting = inbox.data?.items.length;
  const [newRun, close] = [() => setDialog("run"), () => setDialog(null)];
  useKeys({
    t: () => go("#/threads"),
    i: () => go("#/inbox"),
    n: graphs.length > 0 && newRun,
    "?": () => setDialog("keys"),
  });
  return (
    <>
      <header class="bar">
        <Brand />
        <nav aria-label="Screens">
          <a href="#/threads" aria-current={screen === "threads"}>
            Threads
          </a>
          <a href="#/inbox" aria-current={screen === "inbox"}>
            Inbox{" "}
            {!!waiting && <span class="count">{`${waiting}${inbox.data!.after ? "+" : ""}`}</span>}
          </a>
        </nav>
        {user && <span class="muted roomy">{user}</span>}
        {read_only && (
          <span class="tag" title="To act on threads, start Studio with their graphs.">
            read-only
          </span>
        )}
        <button class="quiet roomy" onClick={() => setDialog("keys")}>
          Keys
        </button>
        <Theme />
        {graphs.length > 0 && (
          <button class="primary" onClick={newRun}>
            New run
          </button>
        )}
      </header>
      {screen === "inbox" ? (
        <Inbox inbox={inbox} paged={!!after} />
      ) : screen !== "threads" ? (
        <Empty title="There is no such page">
          <a href="#/threads">See the threads</a>
        </Empty>
      ) : id ? (
        <ThreadScreen key={id} id={id} query={query} />
      ) : (
        <Threads query={query} onNew={newRun} />
      )}
      {dialog === "run" && <NewRun onClose={close} />}
      {dialog === "keys" && <Keys onClose={close} />}
    </>
  );
}

function Theme() {
  const [theme, setTheme] = useState(localStorage.getItem("perdure.theme"));
  useEffect(() => void (document.documentElement.dataset.theme = theme ?? ""), [theme]);
  const toggle = () => {
    const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
    const next = (theme ?? system) === "dark" ? "light" : "dark";
    if (next === system) localStorage.removeItem("perdure.theme");
    else localStorage.setItem("perdure.theme", next);
    setTheme(next === system ? null : next);
  };
  return (
    <button class="quiet" aria-label="Switch between light and dark" onClick={toggle}>
      <svg width="14" height="14" viewBox="0 0 14 14" aria-hidden="true">
        <circle cx="7" cy="7" r="6" fill="none" stroke="currentColor" stroke-width="1.5" />
        <path d="M7 1a6 6 0 0 1 0 12z" fill="currentColor" />
      </svg>
    </button>
  );
}

function Keys({ onClose }: { onClose: () => void }) {
  return (
    <Dialog title="Keyboard" onClose={onClose}>
      <dl class="keys">
        {Object.entries(KEYS).map(([keys, meaning]) => (
          <>
            <dt>
              {keys.split(" ").map((one) => (
                <kbd>{one}</kbd>
              ))}
            </dt>
            <dd>{meaning}</dd>
          </>
        ))}
      </dl>
      <p class="facts">
        <span>Perdure {useAbout().version}</span>
        <a href="studio/assets/licenses.txt">Licences</a>
      </p>
    </Dialog>
  );
}

render(<App />, document.body);
