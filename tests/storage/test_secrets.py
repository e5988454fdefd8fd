import enum
from dataclasses import dataclass
from typing import NamedTuple

import pydantic
import pytest

from perdure._model.secrets import holds_password, looks_secret
from perdure._storage.blobs import unseal
from perdure.agents import Agent, Workflow
from perdure.checkpoint import connect
from perdure.checkpoint.memory import InMemorySaver
from perdure.durable import Encryption
from perdure.errors import ContextWithheldError, DamagedRecordError
from perdure.testing import ScriptedModel
from perdure.types import Command, interrupt
from tests.storage.kit import sql
from tests.support.graphs import THREAD, Slot, chain

SECRET = "s3cr3t-value"


@pytest.mark.parametrize(
    "name",
    """api_key OPENAI_API_KEY x-api-key apiKey APIKey api_keys client_secret password db_pass DB_PWD
    token github_token token2 access_token_string Authorization cookie credentials private_key
    aws_secret_access_key tavily_key OpenAIKey github_pat sentry_dsn connection_string""".split(),  # noqa: SIM905
)
def test_name_looks_secret(name):
    assert looks_secret(name)


@pytest.mark.parametrize(
    "name",
    """user_id model max_tokens token_limit max_api_tokens tokenizer author auth_mode secretary key
    sort_key cache_key monkey keywords first_pass passenger path 42""".split(),  # noqa: SIM905
)
def test_name_looks_ordinary(name):
    assert not looks_secret(name)


TEXTS_WITH_SECRETS = [
    "postgresql://app:{}@db/app",
    "postgresql://app@corp:{}@db/app",
    "postgresql://app:a/{}@db/app",
    "redis://:{}@cache",
    "postgresql://db/app?user=app&password={}",
    "postgresql://db/app?sslpassword={}",
    "host=db user=app password={}",
    "host=db password = '{} x'",
    "Driver={{ODBC}};Server=db;Uid=app;Pwd={};",
    "Server=db;User ID=app;Password={}",
    "mssql+pyodbc:///?odbc_connect=Server%3Ddb%3BPWD%3D{}",
    "AccountName=a;AccountKey={};EndpointSuffix=x",
    "app:{}@tcp(db:3306)/app",
    "jdbc:oracle:thin:app/{}@db",
    "https://api.example/v1?api_key={}",
    "https://api.example/v1?q=a&key={}",
    "https://api.example/cb#access_token={}",
    "https://files.example/a?X-Amz-Signature={}",
    "https://files.example/a?sv=1&sig={}",
    "https://{0}{0}@git.example/repo",
    "token={}",
    "tool --env=OPENAI_API_KEY={}",
    '{{"user": "app", "password": "{}"}}',
    "X-Api-Key: {}",
    "Bearer {0}{0}",
    "sk-ant-{0}{0}",
    "ghp_0123456789abcdef{}",
    "eyJhbGciOiJIUzI1NiJ9.eyJ{}",
    "-----BEGIN RSA PRIVATE KEY-----\n{}",
]


@pytest.mark.parametrize("text", TEXTS_WITH_SECRETS)
def test_text_with_a_secret_is_stored_nowhere(text):
    text = text.format(SECRET)
    config = {
        "configurable": {"thread_id": "t", "where": text, "all": [{"at": (text.encode(),)}]},
        "metadata": {"source": text, "more": {"in": [text]}, "kept": "visible"},
    }
    graph = chain(Slot, use=lambda _: None).compile(saver := InMemorySaver())
    graph.invoke({}, config, context={"services": [{"at": text}]})
    row = saver._log.tables.thread("t")
    assert graph.get_state(THREAD).metadata["kept"] == "visible"
    assert SECRET not in repr([list(graph.get_state_history(THREAD)), unseal(row.settings)])
    assert not row.context


@pytest.mark.parametrize(
    "text",
    [
        "postgresql://app@db:5432/app?sslmode=require",
        "https://example.com:8080/@ann?page=2&sort_key=name&max_tokens=5",
        "host=db user=app",
        "https://example.com/?password=&q=1",
        "user:ann@example.com",
        "Never ask for a password: it is not ours to know.",
        "Basic internationalisation is enough.",
        "task-0123456789abcdef0123456789abcdef",
        "if token == 'if': key = 1",
        "a" * 10**5 + ":",
        "://:" * 10**4,
    ],
    ids=lambda text: text[:30],
)
def test_ordinary_text_is_no_secret(text):
    assert not holds_password(text)


def on_disk(folder):
    # The records of these tests are too short to be compressed.
    return b"".join(path.read_bytes() for path in folder.iterdir())


def test_secret_in_the_config_reaches_the_node_but_not_the_file(tmp_path):
    config = {
        "configurable": {
            "thread_id": "t",
            "api_key": SECRET,
            "model": "visible",
            "x": {"a": [{"token": SECRET}]},
        },
        "metadata": {"Authorization": SECRET},
        "db_password": SECRET,
        "database": f"postgresql://app:{SECRET}@db.invalid/app",
    }
    builder = chain(Slot, use=lambda _, config: {"value": len(config["configurable"]["api_key"])})
    with connect(tmp_path / "t.db") as saver:
        graph = builder.compile(saver)
        assert graph.invoke({}, config) == {"value": len(SECRET)}
        graph.update_state(config, {"value": 0})
    assert b"visible" in on_disk(tmp_path)
    assert SECRET.encode() not in on_disk(tmp_path)


@dataclass(slots=True)
class Settings:
    user: str
    api_key: str | None = None


class Login(NamedTuple):
    user: str
    realm: str
    password: str


class Model(pydantic.BaseModel, extra="allow"):
    _token: str = SECRET


class Header(enum.StrEnum):
    AUTH = "Authorization"


def ask(_, runtime):
    interrupt("?")
    return {"value": repr(runtime.context)}


def resumed_with(path, context):
    for given, extra in (({}, {"context": context}), (Command(resume=1), {})):
        with connect(path) as saver:
            result = chain(Slot, ask=ask).compile(saver).invoke(given, THREAD, **extra)
    return result["value"]


@pytest.mark.parametrize(
    "context",
    [
        {"api_key": SECRET},
        {"services": [{"name": "a", "token": SECRET}]},
        {1: "a", "token": SECRET},
        {Header.AUTH: SECRET},
        {b"cookie": SECRET},
        {"headers": [("Authorization", SECRET)]},
        {"database": f"postgresql://app:{SECRET}@db.invalid/app"},
        {"value": pydantic.SecretStr(SECRET)},
        {"value": SECRET, "client": object()},
        Settings("ann", SECRET),
        Login("ann", "home", SECRET),
        Model(),
    ],
    ids=lambda context: type(context).__name__,
)
def test_context_with_a_secret_or_a_resource_is_not_stored(tmp_path, context):
    with pytest.raises(ContextWithheldError):
        resumed_with(tmp_path / "t.db", context)
    assert SECRET.encode() not in on_disk(tmp_path)


@pytest.mark.parametrize(
    "context",
    [
        Settings("ann"),
        {"max_tokens": 5, "site": "https://example.com:8080/@ann"},
        {"rules": ["Never ask for the user's password.", "Be brief."]},
    ],
    ids=["unset secret", "settings", "prose"],
)
def test_ordinary_context_is_reused_on_resume(tmp_path, context):
    assert resumed_with(tmp_path / "t.db", context) == repr(context)


def test_damaged_context_is_reported_and_can_be_replaced(tmp_path):
    with connect(tmp_path / "t.db") as saver:
        graph = chain(Slot, ask=ask).compile(saver)
        graph.invoke({}, THREAD, context={"a": 1})
        sql(tmp_path / "t.db", "UPDATE perdure_threads SET context = substr(context, 2)")
        with pytest.raises(DamagedRecordError, match="Pass context="):
            graph.invoke(Command(resume=1), THREAD)
        assert graph.invoke(Command(resume=1), THREAD, context={"a": 2}) == {"value": "{'a': 2}"}


def test_the_metadata_of_an_agent_or_a_workflow_keeps_no_secret_in_clear(tmp_path):
    def runners(db):
        flow = Workflow(db=db).add_node("same", lambda value: value).add_edge("__start__", "same")
        return Agent("Help.", model=ScriptedModel(["Hi"]), db=db), flow

    secret = {"crm": {"api_key": "hush"}}
    with connect(tmp_path / "a.db") as saver:
        for runner in runners(saver):
            for call in (runner.run_sync, runner.start):
                with pytest.raises(ValueError, match=r"metadata\['crm'\] looks like a secret"):
                    call("Hi", metadata=secret)
    with connect(tmp_path / "a.db", serde=Encryption(Encryption.new_key())) as saver:
        for runner in (*runners(saver), *runners(None)):
            assert runner.run_sync("Hi", metadata=secret).output == "Hi"
