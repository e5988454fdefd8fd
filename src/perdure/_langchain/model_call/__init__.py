"""The one model call, which `create_react_agent`, `Agent` and the stateless loop all make.

`call` sends, streams and retries. Before it, `requests` makes the messages fit to send, and
`clients` takes over the client's retries. `silence` times it out. After it, `endings` and
`tool_calls` judge the reply. If no callback listens to an OpenAI model, `direct` sends the call,
with `forms` and `openai_format`, and leaves what is unusual to LangChain in a `rehearsal`.
`watcher` sees every model call in a run, a node's own too, and counts it with `tokens`.
"""
