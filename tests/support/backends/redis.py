from tests.support.redis_servers import RedisServer


class Backend(RedisServer):
    pass
