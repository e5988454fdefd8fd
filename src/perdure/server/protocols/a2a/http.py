"""A2A's JSON-RPC binding, on the SDK's dispatcher, and the agent's card."""

from __future__ import annotations

from urllib.parse import quote

from a2a import types
from a2a.server.request_handlers.response_helpers import agent_card_to_dict
from a2a.server.routes.jsonrpc_dispatcher import JsonRpcDispatcher
from fastapi import Request, Response

from perdure import __version__
from perdure.server import guard
from perdure.server.errors import Refused
from perdure.server.protocols.a2a.handler import Handler
from perdure.server.protocols.a2a.parts import text_field
from perdure.server.protocols.offers import offer_of
from perdure.server.protocols.reading import json_in, rpc_refusal
from perdure.server.routes import sse
from perdure.server.routes.common import Access, reply

_TEXT, _JSON = "text/plain", "application/json"


async def respond(request: Request, api: Access, assistant: str) -> Response:
    try:
        request._json = await json_in(request)
    except Refused as refusal:
        return rpc_refusal(refusal)
    dispatcher = JsonRpcDispatcher(Handler(api, assistant), enable_v0_3_compat=True)
    handled = await sse.unless_left(dispatcher.handle_requests(request), request.receive)
    return handled.result() if handled else Response()  # the run goes on


async def card(request: Request, api: Access, assistant: str) -> Response:
    offer, settings = await offer_of(api, assistant), api.settings
    prefix = request.scope["path"].removesuffix(guard.route_of(request.scope))
    url = str(request.url.replace(path=f"{prefix}/a2a/{quote(assistant, safe='')}", query=""))
    takes_text = offer.fields is None or "messages" in offer.fields or text_field(offer)
    skill = types.AgentSkill(
        id=offer.assistant_id, name=offer.name, description=offer.description, tags=[offer.name]
    )
    made = types.AgentCard(
        name=offer.name,
        description=offer.description,
        version=__version__,
        supported_interfaces=[
            types.AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version=version)
            for version in ("1.0", "0.3")
        ],
        capabilities=types.AgentCapabilities(streaming=True, push_notifications=False),
        default_input_modes=[_TEXT, _JSON] if takes_text else [_JSON],
        default_output_modes=[_TEXT, _JSON],
        skills=[skill],
    )
    if settings.api_key or settings.auth or settings.find_user:
        made.security_schemes["bearer"].http_auth_security_scheme.scheme = "Bearer"
        made.security_requirements.add().schemes["bearer"].SetInParent()
    return reply(agent_card_to_dict(made))
