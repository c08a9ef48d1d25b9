"""Tiny random checkpoints, and small tokenizers of the two usual kinds."""

import numpy as np
import tokenizers
import torch
import transformers as hf
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from tilewright_runtime.language.paging import Piece
from tilewright_runtime.tasks.text.description import Description

VOCABULARY, WINDOW = 320, 4
SPECIAL = ["<unk>", "<s>", "</s>"]
TEMPLATE = """\
{{ bos_token }}
{% for message in messages %}
    {% if message.role not in ['system', 'user', 'assistant'] %}
        {{ raise_exception('unknown role ' + message.role) }}
    {% endif %}
[{{ message.role }}] {{ message.content | trim }}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}[assistant]{% endif %}
"""
_TEXT = ["the sky is blue because the air scatters the light of the sun"]
_DECODER = {
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 64,
}


def model(family, **settings):
    torch.manual_seed(0)
    sizes = {} if family == "gpt2" else _DECODER
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = hf.AutoConfig.for_model(family, **(sizes | tokens | settings))
    made = hf.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    # The usual first weights are so small that attention would hardly matter.
    for parameter in made.parameters():
        parameter.normal_(*((0, 0.15) if parameter.dim() > 1 else (0.5, 0.2)))
    return made


def eager(folder):
    return hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(
        False
    )


def assert_steps_like_eager(program, reference, chunks=(7, 1, 1, 3, 1)):
    tokens = torch.randint(3, VOCABULARY, (1, sum(chunks)))
    expected = reference(tokens).logits
    for positions in torch.arange(sum(chunks)).split(chunks):
        logits = program(tokens[:, positions].numpy(), positions.numpy())
        np.testing.assert_allclose(logits, expected[:, positions[-1]], rtol=0, atol=1e-4)


def prompts(*lengths):
    generator = np.random.default_rng(0)
    return [generator.integers(3, 300, each).tolist() for each in lengths]


def logit_error(program, eager):
    """Of a prompt and a step, in pages that are out of order if the cache has any."""
    description, (tokens,) = Description.from_attachments(program.attachments), prompts(300)
    tables = [list(range(19))[::-1]] * len(description.paging.pools)
    pieces = Piece(tokens[:-1], 0, tables, 1), Piece(tokens[-1:], 299, tables, 1)
    steps = (description.convention.arguments(description.paging, [each]) for each in pieces)
    logits = np.concatenate([program(*each) for each in steps])
    return np.abs(logits - eager(torch.tensor([tokens])).logits[0, -2:].numpy()).max()


def assert_cache_stays_narrow(program, eager, cache, tolerance):
    """Checks that no kernel widens the whole cache, whose context is 304."""
    assert program.signature.state[0].dtype.numpy == {"f16": np.float16, "int8": np.int8}[cache]
    names = [each.name for each in program.manifest.dispatches]
    assert not [x for x in names if "304x16_f32" in x and "attention" not in x]
    assert 1e-5 < logit_error(program, eager) < tolerance


def beams_of(eager, prompt, **settings):
    """Returns the tokens that the beam search of transformers finds, without an end token."""
    found = eager.generate(torch.tensor([prompt]), do_sample=False, **settings)[0, len(prompt) :]
    return found.tolist()[
        : -1 if int(found[-1]) in np.ravel(settings.get("eos_token_id", 2)) else None
    ]


def byte_level_tokenizer(template=TEMPLATE):
    """As GPT-2's and Qwen's: a token is any run of bytes."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=300, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(_TEXT, trainer)
    return _wrapped(backend, template)


def sentence_piece_tokenizer(template=TEMPLATE):
    """As Llama 2's: a text loses its first space, and a rare character falls back to bytes."""
    words = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abc", "▁a", "▁b"]
    vocabulary = {word: index for index, word in enumerate(words)}
    backend = tokenizers.Tokenizer(
        models.BPE(vocabulary, [("▁", "a"), ("▁", "b")], byte_fallback=True)
    )
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    return _wrapped(backend, template)


def _wrapped(backend, template):
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    names = dict(zip(["unk_token", "bos_token", "eos_token"], SPECIAL, strict=True))
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **names)
