"""The thread protocol, which `useStream` and `threads.stream` of the npm clients speak."""
