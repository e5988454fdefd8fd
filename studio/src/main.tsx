import { render } from "preact";
import { useEffect, useState } from "preact/hooks";
import { get, key, studio } from "./api";
import { Experiments } from "./Experiments";
import { Form, Labelled } from "./forms/Form";
import { NewRun } from "./forms/NewRun";
import { AboutContext, useAbout, useEvent, useKeys, useSetting } from "./hooks";
import { Inbox } from "./Inbox";
import { Limits } from "./Limits";
import { useLoad } from "./load";
import { Overview } from "./Overview";
import { go, useRoute } from "./router";
import { guardClicks } from "./settling";
import { ThreadScreen } from "./thread/Thread";
import { Threads } from "./Threads";
import type { About, Asked, Page } from "./types";
import { Dialog, Empty, Problem } from "./ui/parts";
import { Toasts } from "./ui/Toasts";

const KEYS = {
  t: "Threads",
  i: "Inbox",
  o: "Overview",
  n: "New run",
  "/": "Filter threads",
  "j k": "Next and previous thread, question or step",
  "g G": "First and newest step",
  "1 2 3 4": "A step's details, chat, state and calls",
  f: "Fork from the step",
  e: "Edit the state",
  c: "Compare",
  "Ctrl+Enter": "Send a form",
  "?": "This list",
};

function App() {
  const [locked, setLocked] = useState(false);
  useEvent("unauthorized", () => setLocked(true));
  const { data, error } = useLoad<About>(studio("about"));
  if (locked || error?.status === 403) return <Unlock />;
  if (!data) {
    return (
      <main class="screen">
        <Problem error={error} />
      </main>
    );
  }
  return (
    <AboutContext.Provider value={data}>
      <Shell />
    </AboutContext.Provider>
  );
}

function Unlock() {
  const submit = async (data: FormData) => {
    key.set(String(data.get("key")).trim());
    await get(studio("about")).catch((error) => {
      key.forget();
      throw error.status === 401 ? new Error("The server did not accept that.") : error;
    });
    location.reload();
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
  const { graphs } = useAbout();
  const { screen, id, query } = useRoute();
  const [dialog, setDialog] = useState<"run" | "keys" | null>(null);
  const newRun = () => setDialog("run");
  const showKeys = () => setDialog("keys");
  const close = () => setDialog(null);
  // Every screen counts the questions.
  const after = screen === "inbox" ? query.after : undefined;
  const every = () => (screen === "inbox" ? 2000 : 5000);
  const inbox = useLoad<Page<Asked>>(studio("inbox", { after }), { every, version: screen });
  useKeys({
    t: () => go("#/threads"),
    i: () => go("#/inbox"),
    o: () => go("#/overview"),
    n: graphs.length > 0 && newRun,
    "?": showKeys,
  });
  return (
    <>
      <Bar screen={screen} inbox={inbox.data} onNew={newRun} onKeys={showKeys} />
      {screen === "inbox" ? (
        <Inbox inbox={inbox} after={after} />
      ) : screen === "overview" ? (
        <Overview query={query} />
      ) : screen === "experiments" ? (
        <Experiments name={id} query={query} />
      ) : screen === "limits" ? (
        <Limits />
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
      <Toasts />
    </>
  );
}

interface BarProps {
  screen: string;
  inbox?: Page<Asked>;
  onNew: () => void;
  onKeys: () => void;
}

function Bar({ screen, inbox, onNew, onKeys }: BarProps) {
  const { graphs, read_only, user, operator } = useAbout();
  const waiting = inbox?.items.length;
  return (
    <header class="bar">
      <Brand />
      <nav aria-label="Screens">
        <a href="#/threads" aria-current={screen === "threads"}>
          Threads
        </a>
        <a href="#/inbox" aria-current={screen === "inbox"}>
          Inbox {!!waiting && <span class="count">{`${waiting}${inbox.after ? "+" : ""}`}</span>}
        </a>
        {["Overview", ...(operator ? ["Experiments", "Limits"] : [])].map((name) => (
          <a href={`#/${name.toLowerCase()}`} aria-current={screen === name.toLowerCase()}>
            {name}
          </a>
        ))}
      </nav>
      <span class="spacer" />
      {user && <span class="muted roomy">{user}</span>}
      {read_only && (
        <span class="tag" title="To act on threads, start Studio with their graphs.">
          read-only
        </span>
      )}
      <button class="quiet roomy" onClick={onKeys}>
        Keys
      </button>
      {key.get() && (
        <button class="quiet" onClick={signOut}>
          Sign out
        </button>
      )}
      <Theme />
      {graphs.length > 0 && (
        <button class="primary" onClick={onNew}>
          New run
        </button>
      )}
    </header>
  );
}

/** The next person at this tab finds neither the key nor the address of a thread. */
function signOut() {
  sessionStorage.clear();
  history.replaceState(null, "", location.pathname);
  location.reload();
}

function Theme() {
  const [theme, setTheme] = useSetting("theme");
  useEffect(() => void (document.documentElement.dataset.theme = theme ?? ""), [theme]);
  const toggle = () => {
    const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
    const next = (theme ?? system) === "dark" ? "light" : "dark";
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

guardClicks();
render(<App />, document.body);
