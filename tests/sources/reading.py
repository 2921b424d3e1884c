"""Drives a source as the pool does."""

import asyncio

import pytest

from keyshared.sources import FileSource, SourceError


def drain(source, into=None, *, leave_open=()):
    """Read to the end or the fault, finish all but `leave_open`, and commit."""
    messages = [] if into is None else into

    async def run():
        await source.open()
        try:
            while batch := await source.read(1000):
                messages.extend(batch)
                for message in batch:
                    if message.position not in leave_open:
                        source.finish(message)
        finally:
            try:
                if commit := source.prepare_commit():
                    await commit()
            finally:
                await source.close()

    asyncio.run(run())
    return messages


def write(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def rows(path, key="k", **options):
    return [message.value for message in drain(FileSource(path, key=key, **options))]


def fault(path, key="k", **options):
    """Return how many rows came before the error, and its text without the folder."""
    messages = []
    with pytest.raises(SourceError) as caught:
        drain(FileSource(path, key=key, **options), messages)
    return len(messages), str(caught.value).replace(f"{path.parent}/", "")
