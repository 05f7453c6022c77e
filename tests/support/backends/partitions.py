"""A Redis Cluster of three primaries, with a namespace's partitions on all of them."""

from tests.support.redis_servers import RedisCluster


class Backend(RedisCluster):
    pass
