"""shardwise inside other people's trainers. Each module needs an extra, and none patches anything globally."""
