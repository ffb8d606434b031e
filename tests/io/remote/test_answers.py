"""What servers are allowed to answer, and seldom do."""

import json
import os
import time
from base64 import b64encode
from email.utils import formatdate
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import streamvit
from streamvit.engine import budget, plan
from streamvit.io.files import File
from streamvit.io.remote import BusyError, s3
from streamvit.io.remote.addresses import parse_address
from streamvit.io.remote.answers import check_status
from streamvit.io.remote.spelling import Spelling
from tests.support import processes
from tests.support.checkpoints import assert_same, filled, llava, read, refusal, save, save_shards
from tests.support.servers import etag_of, serving

pytestmark = pytest.mark.slow

WEIGHTS = filled({"a": (3000, 1000), "b": (7,)})
DATE = "Mon, 01 Jan 2024 00:00:00 GMT"


@pytest.fixture(autouse=True)
def _small_steps(monkeypatch):
    monkeypatch.setattr(budget, "_LARGEST_SLAB", 1 << 19)
    monkeypatch.setattr(plan, "UNIT", 1 << 20)


@pytest.fixture
def bucket(web, monkeypatch):
    """The web server as an S3 with no listings, in which the folder zoo is a bucket."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "CONFIG_FILE", "SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(f"AWS_{name}", "any")
    monkeypatch.setenv("AWS_ENDPOINT_URL", web.url)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    s3._system.cache_clear()
    yield "s3://zoo"
    s3._system.cache_clear()


@pytest.fixture(params=["web", "s3"])
def zoo(request, web):
    """The address of the folder zoo."""
    return request.getfixturevalue("bucket") if request.param == "s3" else f"{web.url}/zoo"


def stamp(address):
    return File.at(parse_address(address)).stamp()


@pytest.mark.parametrize("fault", [400, 401, 403, 404, 524, "whole"])
def test_a_refusal_midway_keeps_the_work(web, zoo, fault):
    save(WEIGHTS, "zoo/in.safetensors")
    web.fault = lambda request: fault if request.part.start > 9e6 else None
    with pytest.raises(streamvit.Error, match=r"(?s)(\d\d\d|Range).*The same command goes on"):
        streamvit.convert(f"{zoo}/in.safetensors", "out.pth")
    web.fault = lambda request: None
    assert streamvit.convert(f"{zoo}/in.safetensors", "out.pth").bytes_resumed > 0
    assert_same(read("out.pth"), WEIGHTS)


@pytest.mark.parametrize("fault", [400, 401, 403, 524, "whole", (200, {"ETag": '"a page"'})])
def test_a_fault_of_one_answer_heals(web, zoo, fault):
    save(WEIGHTS, "zoo/in.safetensors")
    faults = [fault]
    web.fault = lambda request: faults.pop() if faults and request.part.start > 5e6 else None
    assert_same(read(f"{zoo}/in.safetensors"), WEIGHTS)
    assert not faults


@pytest.mark.parametrize(
    ("status", "headers", "seconds"),
    [
        (429, {"retry-after": "7"}, 7),
        (503, {"retry-after": "Mon, 01 Jan 2024 00:01:30 GMT", "date": DATE}, 90),
        (429, {"retry-after": "Monday, 01-Jan-24 00:00:09 GMT", "date": DATE}, 9),
        (429, {"retry-after": "Mon Jan  1 00:00:09 2024", "date": DATE}, 9),
        (429, {"retry-after": DATE}, 0),
        (429, {"retry-after": "soon", "ratelimit": '"api";r=0;t=55'}, 55),
        (429, {"ratelimit": '"api";r=9;t=99, "resolvers";t=5;r=0'}, 5),
        (429, {"ratelimit": '"api";r=10;t=55'}, 0),
        (503, {"ratelimit": '"api";r=0;t=55'}, 0),
    ],
)
def test_the_pause_that_is_asked_for(status, headers, seconds):
    with pytest.raises(BusyError) as raised:
        check_status("file", status, headers, "")
    assert raised.value.seconds == seconds


@given(st.builds("Mon, {} Jan {} {}:00 {:+}".format, *[st.integers()] * 4))
def test_any_date_gives_a_pause(date):
    with pytest.raises(BusyError) as raised:
        check_status("file", 429, {"retry-after": date, "ratelimit": date}, "")
    assert raised.value.seconds >= 0


def test_a_date_to_retry_after_is_kept_to(web, zoo, pauses):
    save(llava(), "zoo/in.safetensors")
    busy = [(503, {"Retry-After": formatdate(time.time() + 200, usegmt=True)})]
    web.fault = lambda request: busy.pop() if busy else None
    assert_same(read(f"{zoo}/in.safetensors"), llava())
    assert pauses == [pytest.approx(200, abs=60)]


def test_s3s_code_for_a_refusal_is_shown(web, bucket, monkeypatch):
    body = b"<Error><Code>ExpiredToken</Code><Message>secret</Message></Error>"
    monkeypatch.setattr(web.handler, "answer", lambda request, *_: request.reply(400, {}, body))
    message = refusal(f"{bucket}/in.safetensors")
    assert ("400 Bad Request (ExpiredToken)" in message, "secret" in message) == (True, False)


def test_a_file_that_is_stored_compressed(web, zoo):
    save(llava(), "zoo/in.safetensors")
    web.file_headers = lambda request, path: {"ETag": '"a"', "Content-Encoding": "gzip"}
    assert "stored compressed (Content-Encoding: gzip)" in refusal(f"{zoo}/in.safetensors")


@pytest.mark.parametrize("folder", ["/zoo/a//", "/zoo//a/", "//zoo/a/", "/zoo%2Fa%2F"])
def test_shards_are_spelled_as_their_index_is(web, folder):
    Path("zoo").mkdir()
    save_shards(llava(), "zoo/a")
    web.fault = lambda request: None if request.path.startswith(f"{folder}model") else 404
    assert_same(read(f"{web.url}{folder}model.safetensors.index.json"), llava())


@pytest.mark.parametrize("served", ["/zoo/a//in", "/zoo/a/in"])
def test_a_doubled_slash_is_kept_unless_it_leads_nowhere(web, zoo, served):
    save(llava(), "zoo/a/in.safetensors")
    web.fault = lambda request: None if request.path.startswith(served) else 404
    assert_same(read(f"{zoo}/a//in.safetensors"), llava())


@given(*[st.lists(st.sampled_from(["a", "b%20", "/", "%2F", "c."])).map("".join)] * 2)
def test_a_spelling_never_leads_to_another_key(named, other):
    key = Spelling(other, is_quoted=True).key
    assert Spelling(Spelling(named, is_quoted=True).of(key), is_quoted=True).key == key


def test_a_redirect_with_a_raw_space(web):
    save(llava(), "a b.safetensors")
    with serving() as mirror:
        web.fault = lambda request: f"{mirror.url}//a b.safetensors?name=a b%2Fc"
        assert_same(read(f"{web.url}/in.safetensors"), llava())
    assert {path for _, path, _ in mirror.requests} == {"//a%20b.safetensors?name=a%20b%2Fc"}


@pytest.mark.parametrize("changes", [False, True])
@pytest.mark.parametrize(
    ("head", "get"),
    [
        ([], ["ETag"]),
        (["ETag"], []),
        (["Last-Modified"], ["ETag", "Last-Modified"]),
        (["ETag", "Last-Modified"], ["Last-Modified"]),
        (["ETag"], ["Last-Modified"]),
        (["Last-Modified"], ["ETag"]),
    ],
    ids=str,
)
def test_a_head_and_a_get_with_different_tags(web, head, get, changes):
    def tags(request, path):
        if changes and request.part.start > 5e6:
            os.utime(path, (0, 0))
        values = {"ETag": etag_of(path), "Last-Modified": formatdate(path.stat().st_mtime)}
        return {name: values[name] for name in (head if request.command == "HEAD" else get)}

    web.file_headers = tags
    address = f"{web.url}/{save(WEIGHTS)}"
    if changes:
        assert "changed while" in refusal(address)
        assert os.listdir() == ["in.safetensors"]
    else:
        streamvit.convert(address, "out.pth")
        assert_same(read("out.pth"), WEIGHTS)


@pytest.mark.parametrize("tags", [{"ETag": '"a"'}, {"ETag": 'W/"a"'}, {"Last-Modified": DATE}])
def test_what_a_query_does_to_a_stamp(web, tags):
    web.file_headers = lambda request, path: tags
    address = f"{web.url}/{save(llava())}"
    [tag], size = tags.values(), os.path.getsize("in.safetensors")
    assert stamp(address) == f"{address} {size} {tag.removeprefix('W/')}"  # As ledgers hold it.
    first, other, signed_anew = (
        stamp(f"{address}?rev={revision}&X-Amz-Date={date}&X-Amz-Signature=secret{date}")
        for revision, date in [(1, 1), (2, 1), (1, 2)]
    )
    assert first != other
    assert (first == signed_anew) == (tag == '"a"')
    assert "secret" not in first


def test_a_batch_follows_a_query_that_has_changed(web):
    web.file_headers = lambda request, path: {"Last-Modified": DATE}
    for sign in (1, -1):
        weights = {name: value * sign for name, value in llava().items()}
        source = f"{web.url}/{save(weights)}?rev={sign}&token=secret"
        Path("jobs.toml").write_text(f'[[job]]\nsource = "{source}"\noutput = "out.pth"')
        assert json.loads(processes.streamvit("batch", "jobs.toml", "--json").stdout)["converted"]
        assert_same(read("out.pth"), weights)
    stored = [path for path in Path().rglob("*") if path.is_file() and path.name != "jobs.toml"]
    assert not any(b"secret" in path.read_bytes() for path in stored)


@pytest.mark.parametrize("entry", ["default", "machine 127.0.0.1"])
@pytest.mark.parametrize("user", ["", "you:own@"])
def test_netrc_is_for_the_first_host_alone(web, monkeypatch, entry, user):
    Path("netrc").write_text(f"{entry} login me password secret")
    monkeypatch.setenv("NETRC", "netrc")
    with serving() as mirror:
        web.fault = lambda request: mirror.url + request.path
        assert_same(read(f"{web.url.replace('//', f'//{user}')}/{save(llava())}"), llava())
    login = b64encode((user[:-1] or "me:secret").encode()).decode()
    assert {headers["Authorization"] for *_, headers in web.requests} == {f"Basic {login}"}
    assert "Authorization" not in str(mirror.requests)


@pytest.mark.parametrize("is_bypassed", [False, True])
def test_a_proxy_from_the_environment(web, monkeypatch, is_bypassed):
    with serving() as proxy:
        monkeypatch.setattr(
            proxy.handler, "answer", lambda request, *_: request.file(Path("in.safetensors"), None)
        )
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1" if is_bypassed else "")
        assert_same(read(f"{web.url}/{save(llava())}"), llava())
    assert (bool(web.requests), bool(proxy.requests)) == (is_bypassed, not is_bypassed)
