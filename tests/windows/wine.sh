#!/bin/bash
# Runs a Windows Python under Wine with the given arguments, in a virtual environment that has this
# checkout. Needs wine, wine64 and micromamba. `make test-wine` calls it.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
version=${WINDOWS_PYTHON:-3.13}
folder=$root/.venv-wine/$version
for program in wine micromamba; do
    command -v $program >/dev/null || { echo "$program is not installed" >&2; exit 1; }
done

# Wine must not open its debugger after a crash, nor offer to download Mono and Gecko.
# Python uses Microsoft's own C runtime, which comes with it. Wine's does not handle Ctrl-Break.
export WINEDLLOVERRIDES="winedbg.exe=d;mscoree=d;mshtml=d;ucrtbase=n,b" WINEDEBUG=-all
export WINEPREFIX=$root/.venv-wine/prefix WINEPATH=Z:$folder/python/Library/bin
packages=$folder/venv/Lib/site-packages

if [ ! -f "$folder/venv/Scripts/python.exe" ]; then
    CONDA_OVERRIDE_WIN=10 micromamba create -q -y -p "$folder/python" -c conda-forge \
        --platform win-64 "python=$version"
    wine winecfg -v win10 2>&1 | cat
    # As most users have it. Its python.exe is only a launcher, which starts the real one.
    # Wine 8 has no CopyFile2, and without that name Python copies files by itself.
    true | wine "$folder/python/python.exe" -c "import _winapi, sys, venv
vars(_winapi).pop('CopyFile2', None); venv.create(sys.argv[1])" "Z:$folder/venv" 2>&1 | cat
fi
if [ "$root/constraints.txt" -nt "$folder/installed" ]; then
    "$root/.venv/bin/uv" pip install --quiet --target "$packages" --python "$root/.venv/bin/python" \
        --python-platform windows --python-version "$version" -c "$root/constraints.txt" \
        -e "$root[web,postgres,mysql,redis]" aiosqlite asgiref asyncpg flask hypothesis \
        psycopg2-binary "sqlalchemy[asyncio]" wrapt pytest pytest-timeout pytest-xdist
    # Wine 8 aborts in the WMI queries that Python's `platform` module makes if it can.
    printf '%s\n' "Z:$root/src" "import sys; sys.modules['_wmi'] = None" > "$packages/checkout.pth"
    touch "$folder/installed"
fi

# Through pipes, because Wine cannot give a file or a closed stream to a program as its console.
cd "$root"
true | wine "$folder/venv/Scripts/python.exe" "$@" 2>&1 | cat
