"""A WSGI application that uses its store while gunicorn preloads it."""

import time

import tarry

app = tarry.App()


@app.cached(ttl=600, early=0)
def greeting(path: str) -> str:
    app.send("loaded")
    time.sleep(0.05)
    return f"hello {path}"


def application(environ, start_response):
    with app.lock("requests"):
        app.send("requested")
        time.sleep(0.001)
    body = greeting(environ["PATH_INFO"]).encode()
    start_response("200 OK", [("Content-Length", str(len(body)))])
    return [body]


greeting("/warm")
