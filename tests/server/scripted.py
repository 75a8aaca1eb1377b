"""A server in this process, whose model writes what a test tells it to."""

import contextlib
import dataclasses

import openai
import pytest
import torch
from starlette.testclient import TestClient
from tokenizers import AddedToken

from hf_ahsd.io.loading.pair import Pair
from hf_ahsd.io.loading.setup import Setup
from hf_ahsd.server.sampling import Sampling
from tests import tiny
from tests.server.in_process import serving

#: It knows tools and reasoning, and prints tools as Python does.
TEMPLATE = """\
{% if tools %}<|turn|>tools: {{ tools | string }} Use <tool_call>.<|end|>{% endif %}
{%- for m in messages %}<|turn|>{{ m.role }}: {{ m.content }}
{%- for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|end|>
{%- endfor %}<|turn|>assistant: {% if enable_thinking is false %}<think></think>{% endif %}"""


def tokenizer_with(markers, template=TEMPLATE):
    """Those that have a bar are special, as is usual."""
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_tokens([AddedToken(m, special="|" in m, normalized=False) for m in markers])
    tokenizer.chat_template = template
    return tokenizer


@dataclasses.dataclass
class Server:
    pair: Pair
    http: TestClient = None
    client: openai.OpenAI = None
    #: The answer, as text or as ids, which the end token follows. With None the model is free.
    script: object = None
    prompts: list = dataclasses.field(default_factory=list)

    def chat(self, script, **fields):
        self.script = script
        fields = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]} | fields
        return self.client.chat.completions.create(**fields)

    @property
    def prompt(self):
        return self.pair.tokenizer.decode(self.prompts[-1])


@contextlib.contextmanager
def scripted(tokenizer, **setup):
    model = tiny.build(vocab_size=len(tokenizer), max_position_embeddings=4096)
    setup = Setup(model=model, tokenizer=tokenizer, **setup)
    server, own = Server(Pair.load(setup)), Sampling.processors

    def processors(sampling, body, start):
        if (script := server.script) is None:
            return own(sampling, body, start)
        tokens = [*(tokenizer.encode(script) if isinstance(script, str) else script), tiny.PAD]

        def urging(ids, scores):
            """A grammar can still say no."""
            if ids.shape[1] == start:
                server.prompts.append(ids[0].tolist())
            wanted = tokens[min(ids.shape[1] - start, len(tokens) - 1)]
            return scores.index_fill(1, torch.tensor([wanted]), 1e4)

        return [urging]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Sampling, "processors", processors)
        with serving(server.pair) as server.http:
            url = "http://testserver/v1"
            server.client = openai.OpenAI(base_url=url, api_key="x", http_client=server.http)
            yield server
