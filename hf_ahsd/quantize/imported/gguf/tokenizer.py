"""The tokenizer of a GGUF model, and the tokens with which that model ends an answer."""

from transformers import PreTrainedTokenizerFast
from transformers.integrations.gguf import (
    convert_gguf_tokenizer,
    get_gguf_tokenizer,
)

from hf_ahsd.quantize.imported.gguf.reading import GgufModel

#: A file has room for few end tokens, so llama.cpp knows the others by their text.
_ENDS = (
    "<|im_end|> <|eot_id|> <|eom_id|> <end_of_turn> <turn|> <|tool_response> <|return|> <|call|>"
)


def read_tokenizer(file: GgufModel) -> PreTrainedTokenizerFast:
    """From the file alone, whatever other models' files lie beside it."""
    if not file.vocabulary:
        raise OSError(f"{file.files[0]} has no tokenizer.")
    architecture, vocabulary, settings = get_gguf_tokenizer(str(file.files[0]))
    core, _ = convert_gguf_tokenizer(architecture, vocabulary)
    return PreTrainedTokenizerFast(tokenizer_object=core, **settings)


def end_tokens(file: GgufModel) -> list[int]:
    named = [file.metadata.get(f"tokenizer.ggml.{x}_token_id") for x in ("eos", "eot", "eom")]
    # gpt-oss ends each of an answer's messages with the token that ends Phi's whole answer.
    texts = {*_ENDS.split(), *["<|end|>"] * (file.architecture == "phi3")}
    spelled = [at for at, text in enumerate(file.vocabulary) if text in texts]
    return list(dict.fromkeys(each for each in (*named, *spelled) if each is not None))
