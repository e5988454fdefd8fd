// Any JSON as a tree. What is folded is not rendered, so a large state opens at once.
import { useState } from "preact/hooks";
import { number, plural } from "../format";
import { classOf, clip, fieldsOf, glance, isObject } from "../json";
import type { Diff, Json } from "../types";
import { Long, Some } from "./parts";

type Entry = [name: string | number, value: Json];

function entriesOf(value: Json): Entry[] {
  if (Array.isArray(value)) return [...value.entries()];
  if (!isObject(value)) return [];
  // What was said in a message comes before its many empty fields.
  const isEmpty = ([, inner]: Entry) => /^(null|\[\]|\{\})$/.test(glance(inner, 4));
  const fields = fieldsOf(value);
  return classOf(value) ? fields.toSorted((a, b) => +isEmpty(a) - +isEmpty(b)) : fields;
}

export function Value({ value, depth = 1 }: { value: Json; depth?: number }) {
  return (
    <div class="value">
      {entriesOf(value).length ? <Entries value={value} depth={depth} /> : <Leaf value={value} />}
    </div>
  );
}

function Entries({ value, depth }: { value: Json; depth: number }) {
  return (
    <Some
      of={entriesOf(value)}
      show={([name, inner]) => <Field key={name} name={name} value={inner} depth={depth} />}
    />
  );
}

function Field({ name, value, depth }: { name?: string | number; value: Json; depth: number }) {
  const size = Array.isArray(value) ? value.length : isObject(value) ? fieldsOf(value).length : 0;
  const [open, setOpen] = useState(depth > 0 && size <= 30);
  const label = name !== undefined && <span class="key">{name}</span>;
  if (!size) {
    return (
      <div class="field">
        {label}
        <Leaf value={value} />
      </div>
    );
  }
  const kind = Array.isArray(value) ? plural(size, "item") : classOf(value);
  return (
    <details open={open} onToggle={(event) => setOpen(event.currentTarget.open)}>
      <summary>
        {label}
        {kind && <span class="kind">{kind}</span>}
        {!open && <span class="glance">{preview(value)}</span>}
      </summary>
      {open && <Entries value={value} depth={depth - 1} />}
    </details>
  );
}

function preview(value: Json): string {
  if (Array.isArray(value)) return value.length && classOf(value[0]) ? "" : glance(value);
  if (!isObject(value) || !classOf(value).endsWith("Message")) return glance(value);
  const calls = Array.isArray(value.tool_calls) ? value.tool_calls.filter(isObject) : [];
  const { content = "" } = value;
  const said = typeof content === "string" ? clip(content, 200) : glance(content);
  return (
    said || calls.map(({ name, args = {} }) => `${name}(${glance(args).slice(1, -1)})`).join(", ")
  );
}

function Leaf({ value }: { value: Json }) {
  if (typeof value !== "string")
    return <span class="literal">{classOf(value) || glance(value, 5000)}</span>;
  return (
    <span class="string">
      <Long text={value} room={600} />
    </span>
  );
}

export function Changes({ diff, none }: { diff: Diff; none: string }) {
  if (!diff.changes.length) return <p class="muted">{none}</p>;
  const where = (path: Diff["changes"][0]["path"]) =>
    path.map((part, n) => (typeof part === "number" ? `[${part}]` : n ? `.${part}` : part));
  return (
    <div class="changes">
      <Some
        of={diff.changes}
        atOnce={50}
        show={({ path, before, after }) => (
          <div class="change">
            <code class="where">{path.length ? where(path) : "the value"}</code>
            {before !== undefined && (
              <del class="value">
                <Field value={before} depth={0} />
              </del>
            )}
            {after !== undefined && (
              <ins class="value">
                <Field value={after} depth={0} />
              </ins>
            )}
          </div>
        )}
      />
      {diff.more_changes > 0 && <p class="muted">And {number(diff.more_changes)} more.</p>}
    </div>
  );
}
