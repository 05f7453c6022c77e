"""URLs as people write and paste them."""

import pytest

from tarry._errors import ConfigError
from tarry._stores import open_store
from tarry._stores.common.url import parse_url, redact

pytestmark = pytest.mark.logic


@pytest.mark.parametrize("password", ["s3cret", "s3cret@/#?[:+", "s3cret?a=b", "s3cret &é"])
@pytest.mark.parametrize("form", ["{}", " {}\n", '"{}"', "psql '{}'", "jdbc:{}"])
def test_a_password_needs_no_escapes_and_is_never_shown(form, password):
    text = form.format(f"Postgresql+psycopg://ann:{password}@a:1, [::1]/my%20db?x=1+2&x=b@c")
    url = parse_url(text)
    assert (url.scheme, url.suffix) == ("postgresql", "psycopg")
    assert (url.user, url.password) == ("ann", password)
    assert (url.hosts, url.path) == ([("a", 1), ("::1", None)], "my db")
    assert url.pairs == [("x", "1+2"), ("x", "b@c")]
    assert "s3cret" not in repr(url) + redact(text)


@pytest.mark.parametrize("password", ["ab/c?d=e", "123?d=e", "a@b?d=e"])
def test_known_options_tell_a_password_from_the_options(password):
    url = parse_url(f"redis://:{password}@host/0?user=ann@corp", known_options=["user"])
    assert (url.password, url.hosts) == (password, [("host", None)])
    assert url.options == {"user": "ann@corp"}


def test_azures_connection_string_opens_the_redis_store():
    store = open_store("127.0.0.1:6380,password=s3cret=,ssl=True,abortConnect=False")
    assert type(store).__name__ == "RedisStore"
    assert "s3cret" not in store.description


def test_an_option_without_a_value_is_not_part_of_the_path():
    url = parse_url("mysql://host/db?ssl")
    assert (url.path, url.options, url.password) == ("db", {"ssl": ""}, None)


@pytest.mark.parametrize(
    "text",
    [
        "x://ann:s3cret/db",
        "x://ann:s3cret@host:port",
        "x://s3cret@host:99999",
        "x://host:port/db?password=a@s3cret",
    ],
)
def test_a_malformed_url_is_refused_without_its_password(text):
    with pytest.raises(ConfigError, match="malformed") as raised:
        parse_url(text)
    assert "s3cret" not in str(raised.value)


@pytest.mark.parametrize(
    "text",
    [
        "host=db password='my s3cret'",
        "ann:s3cret@tcp(db:3306)/app",
        "x://db?sslpassword=s3cret",
        "x://db?api_key=s3cret",
        "x://db?PWD=s3cret",
    ],
)
def test_secrets_are_hidden_in_other_forms_of_address(text):
    assert "s3cret" not in redact(text)
