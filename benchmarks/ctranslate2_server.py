"""CTranslate2 behind the web stack that Pentode uses, with dynamic batching: ctranslate2_server.py MODEL THREADS BATCH

Whenever it is free, it takes the requests that are waiting. It sorts them by length, into batches of at most BATCH.
"""

import asyncio
import socket
import sys

import ctranslate2
import transformers
import uvicorn
from fastapi import FastAPI, Response
from pydantic import BaseModel
from pydantic_core import to_json
from workloads import MODEL

GATHERING_SECONDS = 0.005  # for the clients of the last batch to send their next requests


class Completion(BaseModel):
    prompt: str
    max_tokens: int


def app_of(translator, tokenizer, batch):
    app, waiting, free = FastAPI(), [], asyncio.Lock()

    def translate(bodies):
        sources = [*map(tokenizer.convert_ids_to_tokens, tokenizer([body.prompt for body in bodies]).input_ids)]
        limits = {"max_decoding_length": bodies[0].max_tokens, "max_input_length": 0, "max_batch_size": batch}
        results = translator.translate_batch(sources, beam_size=1, return_end_token=True, **limits)
        answers = [tokenizer.convert_tokens_to_ids(result.hypotheses[0]) for result in results]
        return zip(tokenizer.batch_decode(answers, skip_special_tokens=True), map(len, answers), strict=True)

    async def answer_all():
        async with free:
            if waiting:
                await asyncio.sleep(GATHERING_SECONDS)
                bodies, futures = zip(*waiting, strict=True)
                waiting.clear()
                for future, answer in zip(futures, await asyncio.to_thread(translate, bodies), strict=True):
                    future.set_result(answer)

    @app.post("/v1/completions")
    async def completions(body: Completion):
        waiting.append((body, future := asyncio.get_running_loop().create_future()))
        if len(waiting) == 1:
            await answer_all()
        text, tokens = await future
        return Response(to_json({"choices": [{"text": text}], "usage": {"completion_tokens": tokens}}))

    return app


if __name__ == "__main__":
    folder, threads, batch = sys.argv[1:]
    translator = ctranslate2.Translator(folder, intra_threads=int(threads))
    app = app_of(translator, transformers.AutoTokenizer.from_pretrained(MODEL), int(batch))
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    print(f"serving at http://127.0.0.1:{listener.getsockname()[1]}", file=sys.stderr, flush=True)
    uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False)).run([listener])
