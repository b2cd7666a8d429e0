"""The sharding engine. `docs/design.md` explains it, and defines its words: unit, shard, gather, reduce, pass."""
