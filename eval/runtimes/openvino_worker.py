"""Serves a benchmark from OpenVINO's own environment: one JSON request and answer a line."""

import json
import sys

import numpy as np
import openvino as ov
import openvino_genai as genai


def main() -> None:
    model, draft, threads = sys.argv[1:]
    settings = {"INFERENCE_NUM_THREADS": int(threads)}
    drafting = {"draft_model": genai.draft_model(draft, "CPU", **settings)}
    pipelines = [genai.LLMPipeline(model, "CPU", **settings, **each) for each in ({}, drafting)]
    print(json.dumps(genai.__version__), flush=True)
    for line in sys.stdin:
        prompt, limit, block = json.loads(line)
        pipeline = pipelines[block > 0]
        config = pipeline.get_generation_config()
        config.max_new_tokens, config.num_assistant_tokens, config.do_sample = limit, block, False
        result = pipeline.generate(ov.Tensor(np.array([prompt], dtype=np.int64)), config)
        print(json.dumps(list(result.tokens[0])), flush=True)


if __name__ == "__main__":
    main()
