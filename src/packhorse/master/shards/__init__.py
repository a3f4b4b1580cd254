"""Link shards, which hold the agents' connections so that the leader need not.

A shard does TLS and WebSocket framing, polls its agents, and passes their news to the leader in batches. It decides
nothing. The master's own process always has one, and a large cell has more in processes of their own.
"""
