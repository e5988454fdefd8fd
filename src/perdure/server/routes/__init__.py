"""One module for each group of routes. They reach a resource only through `common.Api`."""
