import json

from tests.server.protocols.conftest import PROJECT
from tests.server.servers import Server


def test_a_project_can_turn_a_protocol_off(tmp_path):
    written = {"graphs": {"shout": f"{PROJECT}/graphs.py:shout"}, "http": {"disable_mcp": True}}
    (tmp_path / "langgraph.json").write_text(json.dumps(written))
    with Server(tmp_path / "db", cwd=tmp_path) as served, served.http() as http:
        assert http.post("/mcp", json={}).status_code == 404
        assert http.get("/a2a/shout/.well-known/agent-card.json").status_code == 200
