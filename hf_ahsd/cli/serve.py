"""`hf-ahsd serve`."""

import argparse
import os
import signal
import socket
import sys

import uvicorn

from hf_ahsd.cli.shared import ahsd_arguments, disk_cache_arguments, read_json_schema
from hf_ahsd.config import bytes_of
from hf_ahsd.frontend.routes.enable import enable
from hf_ahsd.io.loading.pair import Pair
from hf_ahsd.io.loading.setup import Setup
from hf_ahsd.server.access import Access, is_loopback
from hf_ahsd.server.app import Api
from hf_ahsd.server.jobs import Planner
from hf_ahsd.server.service import Service
from hf_ahsd.server.warm_up import warm_up
from hf_ahsd.stats import note_on_core
from hf_ahsd.support.memory import free_memory_beside

_MOST_CONNECTIONS = 1024
_KV_SHARE_OF_FREE = 0.6  # the rest is for activations, the draft's copy and other programs


def run(options: argparse.Namespace) -> int:
    # To a setup, no temperature means greedy. To a server it means that requests have the say.
    setup = Setup.from_options(vars(options) | {"temperature": 1})
    memory = bytes_of("--prefix-cache", options.prefix_cache)
    limit = options.max_kv_memory and bytes_of("--max-kv-memory", options.max_kv_memory)
    if limit == 0:
        raise ValueError("--max-kv-memory must be above 0.")
    schema, settings = read_json_schema(options), ahsd_arguments(options)
    # Before the models load, so that a port that is taken shows at once.
    family, *_, address = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)[0]
    access = _access(options, str(address[0]))
    with socket.create_server(address, family=family) as listener:
        pair = Pair.load(setup)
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
        api = Api(options.served_name or options.model, planner, service, access)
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
            timeout_graceful_shutdown=options.grace_seconds,
        )
        uvicorn.Server(config).run([listener])
    return 0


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
