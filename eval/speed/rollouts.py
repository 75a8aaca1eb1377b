"""The rollouts of TRL's `GRPOTrainer`, 8 samples of 64 tokens, by stock `generate` and by ours."""

import contextlib
import functools
import tempfile

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

import hf_ahsd
from eval.common import Tally, parser, rotated, spec_bench

SAMPLES, NEW_TOKENS, TURNS = 8, 64, 4


def main() -> None:
    arguments = parser(__doc__)
    arguments.set_defaults(model="HuggingFaceTB/SmolLM2-360M-Instruct", draft=None, dtype="float32")
    options = arguments.parse_args()
    tally, (model, tokenizer) = Tally(options), hf_ahsd.load(options.model, dtype=options.dtype)
    draft = options.draft and hf_ahsd.load(options.draft)[0]
    prompts = spec_bench(options.data, tokenizer)["math_reasoning"][: TURNS + 1]
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            num_generations=SAMPLES,
            max_completion_length=NEW_TOKENS,
            use_cpu=True,
            bf16=False,  # which would slow stock down on a CPU that has no such instructions
        )
        data = Dataset.from_dict({"prompt": tokenizer.batch_decode(prompts)})
        trainer = GRPOTrainer(
            model,
            lambda completions, **_: [0] * len(completions),
            config,
            data,
            processing_class=tokenizer,
        )
        model.train()

        def roll_out(name: str, prompt: list[int]) -> int:
            with hf_ahsd.enable(model, draft) if name == "hf_ahsd" else contextlib.nullcontext():
                completions, *_ = trainer._generate_single_turn([prompt] * SAMPLES, None, {})
            return sum(map(len, completions))

        roll_out("hf_ahsd", prompts.pop())
        for turn, prompt in enumerate(prompts):
            for name in rotated(["stock", "hf_ahsd"], turn):
                tally.time("rollouts", name, functools.partial(roll_out, name, prompt))
    tally.report()


if __name__ == "__main__":
    main()
