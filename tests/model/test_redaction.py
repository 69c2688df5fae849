"""The rules by which text is masked, with no database."""

import base64
import json
import pprint
import re
import reprlib
import string
import traceback
from dataclasses import make_dataclass
from urllib.parse import quote, quote_plus, urlencode

import httpx2
import msgspec
import pydantic
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, ValidationError

from skiplock.model.redaction import CUT, HIDDEN, Secrets, is_secret_name

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)
mask = Secrets().mask


def knowing(*values):
    secrets = Secrets()
    secrets.learn({"password": msgspec.to_builtins(list(values))})
    return secrets


SECRET_NAMES = """password_hash password1 new_password_confirm secret_key_base token_value
    api_key_v2 api_key_staging api_keys_by_name token_for_user_id secret_id id_token count_token
    password_reset_url private_key_file X-Amz-Signature X-Amz-Security-Token X-Hub-Signature-256
    Proxy-Authorization token_type_secret authorization_code"""
PLAIN_NAMES = """token_count token_limit tokenCount TOKEN_LIMIT max_tokens token_type token_usage
    token_expires_at password_min_length secret_name api_key_id private_key_path tokenizer
    NoCredentialsError signature key"""


@pytest.mark.parametrize("name", SECRET_NAMES.split() + PLAIN_NAMES.split())
def test_a_name_is_secret_by_what_it_names_in_data_and_in_text(name):
    is_secret = name in SECRET_NAMES.split()
    shown = HIDDEN if is_secret else 4096
    assert is_secret_name(name) == is_secret
    assert Secrets().redact({name: 4096}) == {name: shown}
    assert mask(f"{name}=4096") == f"{name}={shown}"


def test_a_marked_name_is_secret_in_text_too():
    text = "pin=12 {'pin': '7'} spin=3 token_count=9 args=(1,)"
    shown = f"pin={HIDDEN} {{'pin': '{HIDDEN}'}} spin=3 token_count={HIDDEN} args=(1,)"
    assert Secrets(["pin", "token_count"]).mask(text) == shown


# What is between « and » must be hidden, and nothing else.
CREDENTIALS = r"""
https://«ghp_Zq9xK2mPw7LrZq9xK2mPw7Lr»@github.com/a/b.git
https://«sk_live_Zq9xK2mPw7LrZq9x»:@api.stripe.com/v1
{'X-Auth-Key': '«Zq9xK2mPw7Lr»'}
AccountName=a;AccountKey=«Zq9xK2mPw7Lr»;
tool --user ann --password «Zq9xK2mPw7Lr» --verbose
HTTP Request: GET https://api.example/v1?api_key=«k1»&page=2 "HTTP/1.1 200 OK"
Client error '401 Unauthorized' for url 'https://api.example/v1?a=1&access_token=«a.b-c»'
Max retries exceeded with url: /v1?key=«AIza1» (Caused by Timeout())
https://s3.example/x?X-Amz-Credential=«AK%2F1»&X-Amz-Expires=60&X-Amz-Signature=«0f»
https://blob.example/x?sv=2024&sig=«a%2B%3D»#top and https://cdn.example/x?Signature=«a~b_»
https://a.example/?next=https%3A%2F%2Fb.example%3Ftoken%3D«abc»%26page%3D2&x=1
grant_type=password&user%5Bpassword%5D=«a%26b»&client_secret=«abc»&scope=read
host=db password=«p&s,s;(w» dbname=shop
host=db password='«two \' words»' dbname=shop
host=db password=«secret» dbname=shop
Server=db;PWD=«{a b;c=d}»;Database=shop
password = «hunter2»
password=«=abc»
password: «swordfish»
password:«hunter2»
API key: «sk-1» was refused
spring.datasource.password=«abc»
Authorization: Basic «dXNlcjpwdw==»
Authorization: Basic «abcd»
authorization: «AWS4-HMAC-SHA256 Credential=a/b, Signature=0f»
authorization=Bearer «abc» status=401
sent Bearer «abcdefgh.ijk» twice
Cookie: «a=1; b=2»
send: b'GET / HTTP/1.1\r\nAuthorization: Basic «dTpw»\r\nX-Api-Key: «k»\r\nAccept: */*\r\n'
curl -H 'X-Api-Key: «k1»' https://api.example
headers={'X-Api-Key': '«k1»', 'Accept': '*/*'}
{"password":"«a\"b»","otp":«123456»,"n":1}
{"body": "{\"token\": \"«a\\\"b»\", \"n\": 1}"}
[(b'Host', b'a'), (b'Authorization', b'Basic «dTpw»'), (b'x-api-key', b"«it's»")]
[["x-api-key","«k»"],["accept","*/*"]]
Command '['mysql', '--password', '«pw»', '--token=«t»', 'shop']' returned 1
Login(user='ann', password='«a b»', otp=«1234», token=«Token(value='x)')»)
{'credentials': «{'user': 'ann', 'pin': [1, 2]}», 'n': 1}
{'password': '«was cut he»
postgresql://app:«p@ss»@db/shop
postgresql://app:«p/ss»@db:5432/shop
postgresql://app:«7/p@S.s/w»@db/shop
postgresql://app:«p@s/s:w?#»@db/shop
redis://:«1234»@cache and amqp://ann@example.com:«pw»@[::1]:5672/a@b
https://ann:«pw»@example.com/@ann?to=bo@example.com
postgresql://app:«pw»@db/shop?user=a@b
https://x-access-token:«ghp_1»@git.example/shop.git
{"a":"mysql://app:«pw»@db","b":"ann@example.com"}
mysql://app:«was-cut-he»…
-----BEGIN PRIVATE KEY-----\n«MIIEvQIBADANBgkqhkiG9w0B\nAQEFAASC\n»-----END PRIVATE KEY-----
"""


@pytest.mark.parametrize("line", CREDENTIALS.strip().splitlines())
def test_a_credential_is_hidden_and_the_text_around_it_is_kept(line):
    parts = line.replace("»", "«").split("«")
    shown = HIDDEN.join(parts[::2])
    assert mask("".join(parts)) == shown
    assert mask(shown) == shown


def test_what_httpx_writes_is_masked():
    headers = {"X-Api-Key": "s3cr3t", "Authorization": "Basic s3cr3t", "Cookie": "a=1; b=s3cr3t"}
    url = "https://ann:s3cr3t@api.example/v1?api_key=a s3cr3t&page=2"
    request = httpx2.Request("GET", url, headers=headers)
    with pytest.raises(httpx2.HTTPStatusError) as raised:
        httpx2.Response(401, request=request).raise_for_status()
    for text in map(str, [request, request.headers, request.headers.raw, raised.value]):
        assert "s3cr3t" in text
        assert "s3cr3t" not in mask(text)
        assert "api.example" in mask(text)


ORDINARY = """
token = get_token()
self.api_key = os.environ["API_KEY"]
https://example.com:8443/@ann/posts?to=bo@example.com
http://[::1]:8000/a@b http://localhost:8000?to=bo@example.com http://token-service:8080/x
ssh://git@example.com:22/shop.git@v1 mailto:ann@example.com
see http://localhost:8000 or write to ann@example.com
token_count=4096 token_limit: 9000 {'max_tokens': 77, 'token_type': 'bearer'}
Login(password=None, token='') {"secret":null,"has_password":true}
password= host=db
KeyError: 'password'
missing fields: ['password', 'email'] ('token', 'name', 'age')
botocore.exceptions.NoCredentialsError: Unable to locate credentials
jwt.InvalidToken: Token has expired
could not refresh the token: connection refused
Missing authorization: the user is not staff
arn:aws:secretsmanager:eu-west-1:1:secret:shop/db
app/token.py:12: warning, and tests/test_token.py::test_one
sorted(rows, key=len) gave {'key': 'a', 'signature': '(a, b)'}
Connecting... 50% done at 12:30:05
"""


@pytest.mark.parametrize("line", ORDINARY.strip().splitlines())
def test_ordinary_text_is_left_alone(line):
    assert mask(line) == line
    assert knowing("postgres-s3cr3t-0123456789", "0451").mask(line) == line


SOURCE = """
token = get_token()
token = cache.token or fallback
if token == other or not password: raise Refused
def log_in(user: str, password: str, token: Token = None): ...
connect(host=host, password=password, token=self.tokens[0])
get(url, headers={"Authorization": f"Bearer {token}", "X-Api-Key": key})
get(f"https://api.example/?api_key={key}&page=2", headers={"Authorization": "Basic " + pair})
connect("password=" + password, f"postgresql://{user}:{password}@{host}/shop")
log.info("token: %s", token)
connect(password="«hunter2»", user="ann")
connect("host=db password=«hunter2»")
"""


@pytest.mark.parametrize("margin", ["", "    | "])
@pytest.mark.parametrize("line", SOURCE.strip().splitlines())
def test_in_the_source_lines_of_a_traceback_only_literals_are_hidden(line, margin):
    def trace(source, value):
        lines = traceback.format_list([("/app/token.py", 7, "log_in", source)])[0].splitlines()
        return "\n".join(margin + each for each in [*lines, f"ValueError: password={value}"])

    parts = line.replace("»", "«").split("«")
    assert mask(trace("".join(parts), "abc")) == trace(HIDDEN.join(parts[::2]), HIDDEN)


def test_a_secret_that_pydantic_or_reprlib_has_cut_is_masked():
    phrase, card = "Tr0ub4dor&3-correct-horse-battery", "4111 1111 1111 1111 12/29"
    secrets = knowing(phrase, card)
    with pytest.raises(pydantic.ValidationError) as raised:
        pydantic.TypeAdapter(int).validate_python({"sentence": phrase, "a_long_name": card})
    assert f"{{'sentence': '{HIDDEN}...{HIDDEN}'}}" in secrets.mask(str(raised.value))
    assert secrets.mask(reprlib.repr(phrase)) == f"'{HIDDEN}...{HIDDEN}'"
    assert secrets.mask("Tr0u...2/29, Tr0...") == f"{HIDDEN}...{HIDDEN}, Tr0..."


def test_a_known_value_does_not_hide_the_name_of_a_credential_or_get_into_a_mask():
    assert knowing("password", "hidden").mask("password=abc") == f"{HIDDEN}={HIDDEN}"


def test_a_secret_that_is_learnt_later_is_masked_too():
    secrets = knowing("first")
    assert secrets.mask("first second") == f"{HIDDEN} second"
    secrets.learn({"token": "second"})
    assert secrets.mask("first second") == f"{HIDDEN} {HIDDEN}"


def test_a_large_secret_is_masked_and_takes_nothing_from_a_small_one():
    large = "".join(f"{n:x}." for n in range(50_000))
    secrets = knowing(large, "correct-horse-battery")
    assert secrets.mask(f"<{large}> <rrect-horse-b>") == f"<{HIDDEN}> <{HIDDEN}>"
    before, after = secrets.mask(large[70_001:70_500]).split(HIDDEN)
    assert max(len(before), len(after)) < 12


# At this size, a scan that is not linear runs into the suite's timeout.
@pytest.mark.slow
@pytest.mark.parametrize(
    "unit",
    [
        *["token=", "token='", "token=(", "token=<", "token: a b ", "('token', \"x", "token=None,"],
        *["://a:", "://a:@", "@a.a", "\\", "%41", "... ", "a", " ", "PRIVATE KEY-----", "\n"],
        *['  File "a", line 1\n    token=a\n', "[hidden]", "token=)", "?token=None&"],
    ],
)
def test_repetitive_text_is_masked_in_linear_time(unit):
    secrets = knowing("a" * 11 + "b", "a" * 300 + "c")
    for start in ("", "x://a:b password="):
        masked = secrets.mask(start + unit * (100_000 // len(unit)) + "@")
        assert masked != HIDDEN


# The text around a secret has none of these letters, so any that is left has leaked.
TELLTALE = "QWZJ"
values = st.builds(
    "{}{}{}".format,
    st.text(TELLTALE, min_size=2, max_size=4),
    st.text(TELLTALE + string.punctuation + " \n\t\0é€😀", max_size=40),
    st.text(TELLTALE, min_size=2, max_size=4),
)
SPELLINGS = [
    str,
    repr,
    ascii,
    json.dumps,
    quote,
    quote_plus,
    lambda value: quote(value, safe="+&=@"),
    lambda value: repr(value.encode()),
    lambda value: json.dumps(value, ensure_ascii=False).replace("/", "\\/"),
    lambda value: repr(json.dumps(value).encode()),
    lambda value: quote_plus(json.dumps(value)),
    lambda value: quote(quote(value)),
]
PAIRS = [
    lambda name, value: repr({name: value, "kept": 1}),
    lambda name, value: repr({name: [value, {"a": value}], "kept": 1}),
    lambda name, value: json.dumps({name: value, "kept": 1}, separators=(",", ":")),
    lambda name, value: json.dumps({name: {"a": value}, "kept": 1}, indent=2),
    lambda name, value: json.dumps(json.dumps({name: value, "kept": 1})),
    lambda name, value: pprint.pformat({name: value, "kept": 1}, width=1000),
    lambda name, value: repr([(name.encode(), value.encode()), (b"kept", b"1")]),
    lambda name, value: repr(make_dataclass("A", [name.replace("-", "_"), "kept"])(value, 1)),
    lambda name, value: "https://a.example:8443/@a?" + urlencode({name: value, "kept": 1}),
    lambda name, value: f"{name}: {base64.b64encode(value.encode()).decode()}0\nkept: 1",
]
# Each size of index has its own quick test for whether a text needs a search.
others = st.sampled_from([[], ["0123456789" * 20], [f"other{n}" for n in range(30)]])


@seeded
@given(st.sampled_from(SECRET_NAMES.split()), values)
def test_any_value_is_hidden_under_a_secret_name(name, value):
    for write in PAIRS:
        masked = mask(write(name, value))
        assert not set(TELLTALE) & set(masked)
        assert "kept" in masked


@seeded
@given(st.text(TELLTALE + "@/:?#%!$&*+=", min_size=1, max_size=30), st.sampled_from(["", "/a@b"]))
def test_any_password_is_hidden_in_a_url(password, path):
    # The first begins another URL, and the second is a host with a query.
    assume("://" not in password and not re.search(r"@.+\?.+=", password))
    url = "at mysql://app:{}@db.example:3306" + path + " now"
    masked = mask(url.format(password))
    assert not set(TELLTALE) & set(masked)
    assert masked.endswith(f"@db.example:3306{path} now")


@seeded
@given(values, others)
def test_a_known_value_is_hidden_in_every_spelling(value, others):
    secrets = knowing(value, *others)
    for spell in SPELLINGS:
        before, after = secrets.mask(f"got {spell(value)} back").split(HIDDEN)
        assert before in ("got ", "got '", 'got "', "got b'", 'got b"', "got b'\"", "got %22")
        assert after in (" back", "' back", '" back', "\"' back", "%22 back")


@seeded
@given(st.binary(min_size=16, max_size=60), others)
def test_known_bytes_are_hidden_as_a_repr_and_as_base64(value, others):
    secrets = knowing(value, *others)
    assert secrets.mask(repr(value)) in (f"b'{HIDDEN}'", f'b"{HIDDEN}"')
    assert secrets.mask(base64.b64encode(value).decode()) == HIDDEN


@seeded
@given(values, others, st.integers(0, 40), st.sampled_from(SPELLINGS))
def test_any_run_of_a_known_value_is_hidden(value, others, at, spell):
    value += "QW-ZJ-WQ-JZ-"
    secrets, at = knowing(value, *others), at % (len(value) - 11)
    for part in (value[at : at + 12], value[: at + 4] + CUT):
        if part.strip(" +"):
            assert not set(TELLTALE) & set(secrets.mask(f"{'.' * at} {spell(part)}"))


fragments = st.sampled_from(
    [
        *["password", "token", "Cookie", "Bearer ", "x://", "abcd", "hidden", HIDDEN, CUT, "..."],
        *[*"=:,'\"\\@/?&()[]{}<> \n%+a1", "%3D", "\\x", "\\u00e9", '  File "a", line 1\n    '],
    ]
)
jumbles = st.lists(fragments, max_size=30).map("".join)


@settings(seeded, max_examples=500)
@given(jumbles, st.lists(jumbles, max_size=2))
def test_masking_again_changes_nothing(text, known):
    secrets = knowing("abcd", *known)
    masked = secrets.mask(f"start {text}")
    assert masked.startswith("start")
    assert secrets.mask(masked) == masked


def test_pydantic_does_not_show_the_value_of_a_secret_field():
    class Login(BaseModel):
        user: int
        password: str = Field(max_length=3)

    with pytest.raises(ValidationError) as caught:
        Login(user="ann", password="Zq9xK2mPw7Lr")
    shown = mask(str(caught.value))
    assert shown == str(caught.value).replace("'Zq9xK2mPw7Lr'", HIDDEN)
    assert mask(shown) == shown
