"""A load generator for /v1/completions that takes some 50 us a request, since it shares the server's cores."""

import asyncio
import json
import time
from typing import NamedTuple


class Reply(NamedTuple):
    text: str
    tokens: int
    seconds: float


async def _read(reader):
    head = (await reader.readuntil(b"\r\n\r\n")).lower()
    assert head.startswith(b"http/1.1 200"), head + await reader.read(1000)
    if b"content-length:" in head:
        return [json.loads(await reader.readexactly(int(head.split(b"content-length:")[1].split()[0])))]
    chunks = []
    while size := int(await reader.readline(), 16):
        chunks.append((await reader.readexactly(size + 2))[:-2])
    await reader.readline()
    *events, last, _ = b"".join(chunks).split(b"\n\n")
    assert last == b"data: [DONE]", last
    return [json.loads(event.removeprefix(b"data: ")) for event in events]


async def _client(port, waiting, replies):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    for number, body in waiting:
        patience, start = body.get("leaves_after"), time.perf_counter()
        data = json.dumps(body | {"leaves_after": None}).encode()
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n"
        writer.write(f"{head}Content-Type: application/json\r\n\r\n".encode() + data)
        if patience is None:
            events = await _read(reader)
            text = "".join(choice["text"] for event in events for choice in event["choices"])
            replies[number] = Reply(text, events[-1]["usage"]["completion_tokens"], time.perf_counter() - start)
        else:
            await asyncio.sleep(patience)
            writer.close()
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.close()


def send(port, bodies, clients):
    """Each client sends the next body when it has its reply, or hangs up if the body says when it `leaves_after`."""
    waiting, replies = enumerate(bodies), [None] * len(bodies)

    async def run():
        await asyncio.gather(*(_client(port, waiting, replies) for _ in range(clients)))

    asyncio.run(run())
    return replies
