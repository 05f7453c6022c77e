"""The package as users get it."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.slow


def python(code, *args):
    command = [sys.executable, "-c", code, *args]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_importing_and_making_an_app_loads_no_driver_or_tool():
    loaded = python(
        "import sys, tarry; tarry.App('postgresql://db/x', cache_url='redis://db', broker='amqp://q');"
        "print(*sys.modules)"
    ).split()
    heavy = "psycopg pymysql redis pika confluent_kafka sqlite3 click rich psutil cronsim starlette"
    assert {*heavy.split(), "asyncio", "ssl"} & set(loaded) == set()


@pytest.mark.parametrize(
    ("url", "driver", "extra"),
    [
        ("postgresql://u:hunter2@db/x", "psycopg", "postgres"),
        ("mariadb://u:hunter2@db/x", "pymysql", "mysql"),
        ("valkey://u:hunter2@db", "redis", "redis"),
    ],
)
def test_a_missing_driver_names_the_extra(url, driver, extra):
    message = python(
        "import sys, tarry; sys.modules[sys.argv[2]] = None\n"
        "try: tarry.App(sys.argv[1]).counts()\n"
        "except tarry.ConfigError as error: print(error)",
        url,
        driver,
    )
    assert f"[{extra}]" in message
    assert "hunter2" not in message


def test_the_wheel_holds_every_file_of_the_package(tmp_path):
    command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")

    source = ROOT / "src"
    files = {
        str(p.relative_to(source)) for p in source.rglob("*") if p.is_file() and p.suffix != ".pyc"
    }
    assert files <= set(zipfile.ZipFile(wheel).namelist())
