"""`hf-ahsd serve`."""

import argparse
import asyncio
import os
import re
import signal
import socket
import sys
from collections.abc import Sequence
from pathlib import Path

import uvicorn

from hf_ahsd.cli.shared import ahsd_arguments, disk_cache_arguments, read_json_schema
from hf_ahsd.config import bytes_of
from hf_ahsd.executor.forward.selection import BASE_MODEL
from hf_ahsd.frontend.routes.enable import enable
from hf_ahsd.io.loading.pair import Pair
from hf_ahsd.io.loading.setup import Setup
from hf_ahsd.server.access import Access, is_loopback
from hf_ahsd.server.app import Api
from hf_ahsd.server.grammar_compiler import start_helper
from hf_ahsd.server.jobs import Planner
from hf_ahsd.server.service import Service
from hf_ahsd.server.warm_up import warm_up
from hf_ahsd.stats import note_on_core
from hf_ahsd.support.memory import free_memory_beside

_MOST_CONNECTIONS = 1024
_SECONDS_FOR_LAST_WORDS = 3
_KV_SHARE_OF_FREE = 0.6  # the rest is for activations, the draft's copy and other programs


def run(options: argparse.Namespace) -> int:
    # To a setup, no temperature means greedy. To a server it means that requests have the say.
    only, named = split_adapters(options.adapter or ())
    setup = Setup.from_options(vars(options) | {"temperature": 1, "adapter": only})
    if (name := options.served_name or options.model) in named:
        raise ValueError(f"{name} is the name of the model, and so cannot be an adapter's.")
    memory = bytes_of("--prefix-cache", options.prefix_cache)
    limit = options.max_kv_memory and bytes_of("--max-kv-memory", options.max_kv_memory)
    if limit == 0:
        raise ValueError("--max-kv-memory must be above 0.")
    schema, settings = read_json_schema(options), ahsd_arguments(options)
    # Before the models load, so that a port that is taken shows at once.
    family, *_, address = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)[0]
    access = _access(options, str(address[0]))
    with socket.create_server(address, family=family) as listener:
        start_helper()
        pair = Pair.load(setup, adapters=list(named.values()))
        models: dict[str, str | None] = {name: None}
        if named:
            models = dict(zip([name, *named], [BASE_MODEL, *pair.model.peft_config], strict=True))
        settings |= {"tokenizer": pair.tokenizer, **pair.draft_arguments}
        limit = limit or int(_KV_SHARE_OF_FREE * free_memory_beside(pair.model))
        handle = enable(
            pair.model,
            **settings,
            continuous_batching=options.batch_size,
            prefix_cache=memory or None,
            max_kv_memory=limit,
            **disk_cache_arguments(options),
        )
        handle.shared.freeze()
        warm_up(pair, handle)

        service = Service(pair, handle, options.batch_size + options.max_queue)
        planner = Planner(pair, schema, options.temperature)
        api = Api(models, planner, service, access)
        host, port = listener.getsockname()[:2]
        print(note_on_core(handle.last_stats), end="", file=sys.stderr)
        if own := planner.sampling.from_model:
            listed = ", ".join(f"{name}={value}" for name, value in own.items())
            print(f"Unless a request names its own, the model sets {listed}.", file=sys.stderr)
        print(f"Keys and values may take {limit / 1e9:.3g} GB.", file=sys.stderr)
        print(
            f"Serving on http://{f'[{host}]' if ':' in host else host}:{port}/v1",
            file=sys.stderr,
            flush=True,
        )
        # uvicorn lets running answers end, and then raises the signal again for this handler.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        config = uvicorn.Config(
            api.application(),
            log_level="warning",
            limit_concurrency=_MOST_CONNECTIONS,
            timeout_graceful_shutdown=options.grace_seconds + _SECONDS_FOR_LAST_WORDS,
        )
        _Server(config, api, options.grace_seconds).run([listener])
    return 0


class _Server(uvicorn.Server):
    """When the grace period ends, clients get an error. uvicorn alone would cut them off."""

    def __init__(self, config: uvicorn.Config, api: Api, grace_seconds: int) -> None:
        super().__init__(config)
        self._api, self._grace_seconds = api, grace_seconds

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(self._grace_seconds, self._api.end_answers)
        await super().shutdown(sockets)


def split_adapters(given: Sequence[str]) -> tuple[str | None, dict[str, str]]:
    """The one adapter that has no name, or else those that have one, by their names."""
    named: dict[str, str] = {}
    for each in given:
        found = re.fullmatch(r"([\w.:@-]+)=(.+)", each)
        if found is None or Path(each).is_dir():
            if len(set(given)) > 1:
                raise ValueError(f"Several adapters need a name each, as in --adapter NAME={each}")
            return each, {}
        if named.setdefault(found[1], found[2]) != found[2]:
            raise ValueError(f"Two adapters have the name {found[1]}.")
    return None, named


def _access(options: argparse.Namespace, address: str) -> Access:
    keys = options.api_key or list(filter(None, [os.environ.get("HF_AHSD_API_KEY")]))
    if not all(key and key == key.strip() for key in keys):
        raise ValueError("An API key is empty, or has white space around it.")
    if keys and options.no_api_key:
        raise ValueError("--no-api-key cannot go with --api-key or $HF_AHSD_API_KEY.")
    if not (keys or options.no_api_key or is_loopback(address)):
        raise ValueError(
            f"Other machines can reach --host {options.host}. Give --api-key, or --no-api-key to "
            "let anybody in."
        )
    return Access(keys, options.allow_origin or (), is_public=options.no_api_key)
