"""Pictures of a graph, made with no network.

`outline` finds the arrows of a plan. A `figure` is boxes and arrows, which `mermaid` and `dot`
spell for those tools, and which `layout` places for `text` and `svg`.
"""
