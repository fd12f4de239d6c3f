"""A TCP relay on loopback that counts round trips, and can delay them or lose an answer."""

import asyncio
import contextlib
import sys

import sqlalchemy as sa


class Relay:
    def __init__(self, url, delay=0.0):
        self._target = sa.make_url(url)
        self._delay = delay
        self._writers = []
        self.round_trips = 0
        self.bytes_to_client = 0
        self.lose_next_answer = False
        self.is_silent = False

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        port = self._server.sockets[0].getsockname()[1]
        self.url = self._target.set(host="127.0.0.1", port=port).render_as_string(hide_password=False)
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for writer in self._writers:
            writer.close()

    @contextlib.asynccontextmanager
    async def shut(self):
        """An outage: connections break, and new ones are refused."""
        port = self._server.sockets[0].getsockname()[1]
        await self.__aexit__()
        yield
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", port)

    async def _serve(self, from_client, to_client):
        from_server, to_server = await asyncio.open_connection(self._target.host, self._target.port or 5432)
        self._writers += [to_client, to_server]
        answered = True

        async def requests():
            nonlocal answered
            while data := await from_client.read(2**16):
                if answered:
                    self.round_trips += 1
                    answered = False
                    if self._delay:
                        await asyncio.sleep(self._delay)
                to_server.write(data)
            to_server.close()

        async def answers():
            nonlocal answered
            while data := await from_server.read(2**16):
                if self.lose_next_answer:
                    self.lose_next_answer = False
                    break
                if self.is_silent:
                    continue
                answered = True
                self.bytes_to_client += len(data)
                to_client.write(data)
            to_client.close()

        with contextlib.suppress(OSError, asyncio.CancelledError):
            await asyncio.gather(requests(), answers())


async def serve_delayed(url):
    async with Relay(url, delay=0.001) as relay:
        print(relay.url, flush=True)
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(serve_delayed(sys.argv[1]))
