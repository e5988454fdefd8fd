"""Studio: a page that shows what agents did, and answers them.

`bundle/` is built from `studio/` at the repository's root, by `make studio`. The page reads
through `routes`, which need no graph's code, and changes threads through the server's own API
and `steering`.
"""

from __future__ import annotations

from typing import Any

from fastapi import FastAPI

from perdure.server.studio import page, routes, steering
from perdure.server.studio.viewer import Studio


def mount(app: FastAPI, saver: Any, acts: bool) -> None:
    """`app` is a `guarded_app`. Unless Studio `acts`, it needs no backend and writes nothing."""
    app.state.studio = Studio(saver, acts)
    app.state.public.append(lambda scope: page.is_asked_for(scope, app.state.settings.app))
    app.router.routes += page.routes()
    for router in (routes.router, steering.router) if acts else (routes.router,):
        app.include_router(router, prefix="/studio/api", include_in_schema=False)
