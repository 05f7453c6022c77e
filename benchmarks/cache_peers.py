"""Each cache, set up as its own documentation advises, as a decorator for a sync loader.

The async ones take a loader that awaits, and give a coroutine function.
"""

import json
import threading

import tarry


def tarry_cached(url, ttl, name="bench", local=32 << 20, **options):
    app = tarry.App(url, namespace=name, max_local_cache_size=local)
    return app.cached(ttl, name=name, jitter=0, **options)


def plain(url, ttl, name="bench"):
    """GET, and on a miss load and SET: what most applications do."""
    import redis

    client = redis.Redis.from_url(url)

    def decorate(loader):
        def call(key):
            if (found := client.get(f"{name}:{key}")) is not None:
                return json.loads(found)
            value = loader(key)
            client.set(f"{name}:{key}", json.dumps(value), px=int(ttl * 1000))
            return value

        return call

    return decorate


def dogpile(url, ttl, name="bench", stale=0):
    from dogpile.cache import make_region

    def in_background(cache, key, creator, mutex):
        def run():
            try:
                cache.set(key, creator())
            finally:
                mutex.release()

        threading.Thread(target=run).start()

    region = make_region(async_creation_runner=in_background if stale else None)
    if url is None:
        region.configure("dogpile.cache.memory", expiration_time=ttl)
    else:
        arguments = {"url": url, "distributed_lock": True, "thread_local_lock": False}
        region.configure("dogpile.cache.redis", expiration_time=ttl, arguments=arguments)
    return region.cache_on_arguments(namespace=name)


def cashews(url, ttl, name="bench", stale=0, lock=True):
    from cashews import Cache

    cache = Cache()
    cache.setup(url or "mem://")
    if stale:
        return cache.early(ttl=ttl + stale, early_ttl=ttl, key=name + ":{key}")
    return cache(ttl=ttl, key=name + ":{key}", lock=lock)


def cachebox(url, ttl):
    import cachebox

    return cachebox.cached(cachebox.TTLCache(1000, ttl))
