"""A bearer token is its user's name. `bare` only identifies; `ruled` also decides access."""

from langgraph_sdk import Auth

bare, ruled = Auth(), Auth()


async def authenticate(authorization, path_params):
    name = (authorization or "").removeprefix("Bearer ")
    if name == "crash":
        raise RuntimeError("the token was hunter2")
    if not name:
        raise Auth.exceptions.HTTPException(401, "Who are you?")
    return {"identity": name, "team": name.partition("@")[2] or name, "api_token": "t0ps3cret"}


bare.authenticate(authenticate)
ruled.authenticate(authenticate)


@ruled.on
async def by_team(ctx, value):
    value.setdefault("metadata", {})["team"] = ctx.user.team
    return {"team": ctx.user["team"]}


@ruled.on.threads.delete
async def no_interns(ctx, value):
    return not ctx.user.identity.startswith("intern") and {"team": {"$eq": ctx.user.team}}


@ruled.on.store
async def own_shelf(ctx, value):
    value["namespace"] = (ctx.user.team, *value["namespace"])
