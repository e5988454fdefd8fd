"""schemathesis sends what the OpenAPI file allows, and what it does not."""

import pytest
import schemathesis
from fastapi import FastAPI
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode

from perdure.server.studio import routes, steering

EXAMPLES = 6
ENDLESS = "/threads/{thread_id}/stream"


def operations_of(schema):
    return [result.ok() for result in schemathesis.openapi.from_dict(schema).get_all_operations()]


def studios_schema():
    """The server leaves these routes out of its own."""
    app = FastAPI()
    for router in (routes.router, steering.router):
        app.include_router(router, prefix="/studio/api")
    return app.openapi()


@pytest.mark.timeout(600)
@pytest.mark.slow
def test_no_request_is_a_server_error(server, client, http):
    operations = operations_of(http.get("/openapi.json").json()) + operations_of(studios_schema())
    assert len(operations) > 60
    # Each database takes half. The loop may call only the receiver of webhooks, so it refuses.
    finite = [one for one in operations if one.path != ENDLESS]
    for operation in finite[isinstance(server.db, str) :: 2]:
        thread = client.threads.create(graph_id="steps")["thread_id"]
        real = {"thread_id": thread}
        if operation.path.startswith("/studio"):
            client.runs.wait(thread, "steps", input={"do": {"ask": ["?"]}})
            step = client.threads.get_state(thread)["checkpoint_id"]
            real = {"id": thread, "ns": "", "first": step, "second": step}
        if "{assistant_id}" in operation.path:
            real["assistant_id"] = client.assistants.create("nested")["assistant_id"]
        if "{run_id}" in operation.path:
            real["run_id"] = client.runs.create(thread, "steps", input={})["run_id"]
        if "{cron_id}" in operation.path:
            cron = client.crons.create_for_thread(thread, "steps", schedule="0 0 1 1 *")
            real["cron_id"] = cron["cron_id"]
        fuzz(server.url, http, operation, real)
        http.delete(f"/threads/{thread}")
    assert "Exception in ASGI application" not in server.log


def fuzz(url, http, operation, real):
    cases = [operation.as_strategy(generation_mode=mode) for mode in GenerationMode]

    @settings(
        max_examples=EXAMPLES,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.one_of(cases), st.integers(0, 3))
    def check(case, luck):
        if luck != 3:  # so that most get past "not found"
            for named in (case.path_parameters, case.query):
                for key in real.keys() & set(named or ()):
                    named[key] = real[key]
        for body in case.body if isinstance(case.body, list) else [case.body]:
            if isinstance(body, dict) and "/runs" in operation.path:
                body.pop("after_seconds", None)  # a wait would last that long
                body |= {"assistant_id": "steps"} if "assistant_id" in body else {}
        response = case.call(base_url=url, timeout=120)
        assert response.status_code < 500, case.as_curl_command()

    check()
