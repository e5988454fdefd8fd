// markdown-it parses, and only the elements listed here are made of its tokens. No string ever
// becomes markup, which the page's policy forbids anyway, and nothing is fetched.
import MarkdownIt, { type Token } from "markdown-it";
import { type ComponentChildren, h } from "preact";
import { useMemo } from "preact/hooks";

const ELEMENTS = new Set(
  "p h1 h2 h3 h4 h5 h6 blockquote ul ol li table thead tbody tr th td em strong s a".split(" "),
);

const parser = new MarkdownIt({ html: false });

export function Markdown({ text }: { text: string }) {
  return <div class="markdown">{useMemo(() => nodesOf(parser.parse(text, {})), [text])}</div>;
}

function nodesOf(tokens: Token[]): ComponentChildren[] {
  const open = [{ token: tokens[0]!, children: [] as ComponentChildren[] }];
  for (const token of tokens) {
    if (token.nesting > 0) {
      open.push({ token, children: [] });
      continue;
    }
    const closed = token.nesting < 0 && open.pop();
    open.at(-1)!.children.push(closed ? element(closed.token, closed.children) : leaf(token));
  }
  return open[0]!.children;
}

function element(token: Token, children: ComponentChildren[]): ComponentChildren {
  const { tag, hidden } = token;
  const attribute = (name: string) => String(token.attrGet(name) ?? "");
  if (hidden || !ELEMENTS.has(tag)) return children;
  if (tag === "a") return link(attribute("href"), children);
  if (tag === "ol") return <ol start={Number(attribute("start") || 1)}>{children}</ol>;
  if (tag === "table")
    return (
      <div class="wide" tabIndex={0}>
        <table>{children}</table>
      </div>
    );
  return h(tag, { class: /^text-align:(\w+)$/.exec(attribute("style"))?.[1] }, children);
}

function leaf(token: Token): ComponentChildren {
  switch (token.type) {
    case "inline":
      return nodesOf(token.children ?? []);
    case "code_inline":
      return <code>{token.content}</code>;
    case "fence":
    case "code_block":
      return <pre tabIndex={0}>{token.content}</pre>;
    case "softbreak":
    case "hardbreak":
      return <br />;
    case "hr":
      return <hr />;
    case "image":
      return link(String(token.attrGet("src")), `[image: ${token.content}]`);
    default:
      return token.content;
  }
}

/** Its words are a model's, so the reader is shown where it leads. */
function link(href: string, words: ComponentChildren): ComponentChildren {
  if (!/^(https?:\/\/|mailto:)/i.test(href)) return words;
  return (
    <a href={href} title={href} target="_blank" rel="noopener noreferrer">
      {words}
    </a>
  );
}
