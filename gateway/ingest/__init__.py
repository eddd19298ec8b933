"""The one way into the store, for live messages, imports and replays."""
