"""The coordinator's state and behaviour, on one asyncio loop. It opens no socket of its own."""
