"""schemathesis sends what the OpenAPI file allows, and what it does not."""

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode

EXAMPLES = 6
ENDLESS = "/threads/{thread_id}/stream"


@pytest.mark.timeout(600)
def test_no_request_is_a_server_error(server, client, http):
    schema = schemathesis.openapi.from_dict(http.get("/openapi.json").json())
    operations = [result.ok() for result in schema.get_all_operations()]
    assert len(operations) > 50
    # Each database takes half. The loop has tests of its own, against mocks.
    mine = [one for one in operations if not one.path.startswith("/loop") and one.path != ENDLESS]
    for operation in mine[isinstance(server.db, str) :: 2]:
        thread = client.threads.create(graph_id="steps")["thread_id"]
        real = {"thread_id": thread}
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
            named = case.path_parameters or {}
            case.path_parameters = {key: real.get(key, value) for key, value in named.items()}
        for body in case.body if isinstance(case.body, list) else [case.body]:
            if isinstance(body, dict) and "/runs" in operation.path:
                body.pop("after_seconds", None)  # a wait would last that long
                body |= {"assistant_id": "steps"} if "assistant_id" in body else {}
        response = case.call(base_url=url)
        assert response.status_code < 500, case.as_curl_command()

    check()
