"""A page of mixed text, and small vocabularies that are trained on it, as GGUF keys."""

import functools
import io
import json

import pytest
import tokenizers

PAGE = """\
The ferry leaves at 7:45, and it's late again. WE'LL wait; they'd said so, and I've no choice.
Tickets cost $12.50 for 1 adult, 1,234,567 rupiah for 3 cars, or 20% less after 2031-04-09.
Die Fähre über den Fluß kostet größeren Gruppen zwölf Euro weniger – „wirklich?“
L'été dernier, où était le cœur de la forêt ? ¿Dónde está el niño? Não há ninguém aqui.
Паром отходит в 19 часов, но капитан ещё не пришёл. Το πλοίο φεύγει αύριο το πρωί.
渡船七点四十五分出发，请提前１０分钟到达码头。
フェリーは今日も遅れています。배는 내일 아침에 떠납니다.
تغادر العبّارة في الساعة ٧:٤٥ صباحًا. המעבורת יוצאת מחר בבוקר.
नौका सुबह ७ बजे निकलती है। เรือข้ามฟากออกเวลาเจ็ดโมง Chuyến phà khởi hành lúc bảy giờ.
Signs: x² + ½ ≤ Ⅷ, a→b, ©™, 😀👍🏽, 👩\u200d🔬, 🇳🇴 and a no-break\u00a0space... really?!

def fareFor(HTTPRequest, n_seats=3):
\tif n_seats >= 100:  # https://example.com/a/b?c=1&d=2
        return {"total": 1e-5, 'ids': [0x1F, 007]}

   Three spaces lead this line, and two end it.\x20\x20
A line from Windows\r\n\r\n\n
The end.\x20"""  # noqa: RUF001
DECOMPOSED = "Die Fa\u0308hre, l'e\u0301te\u0301"


def prefixed(**keys):
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


@functools.cache
def byte_level():
    """A vocabulary and its merges, trained with no rule, so that merges cross every rule's cuts."""
    bytes_only = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = bytes_only
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=1500, initial_alphabet=bytes_only.alphabet(), show_progress=False
    )
    windows = (PAGE[start : start + 5] for start in range(len(PAGE)))
    tokenizer.train_from_iterator(windows, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    # No merge makes the last token, so only a rule that ignores merges can give it.
    vocabulary = model["vocab"] | {"Tickets": len(model["vocab"])}
    return vocabulary, [tuple(pair) for pair in model["merges"]]


def byte_level_keys(rule):
    """`byte_level`, followed by the control tokens <s> and </s>."""
    vocabulary, merges = byte_level()
    return prefixed(
        model="gpt2",
        pre=rule,
        tokens=[*sorted(vocabulary, key=vocabulary.get), "<s>", "</s>"],
        token_type=[1] * len(vocabulary) + [3, 3],
        merges=list(map(" ".join, merges)),
        bos_token_id=len(vocabulary),
        eos_token_id=len(vocabulary) + 1,
    )


@functools.cache
def sentencepiece(add_space_prefix):
    """A model with Llama 2's settings, and its keys. Rare characters fall back on bytes."""
    library = pytest.importorskip("sentencepiece")
    stored = io.BytesIO()
    library.SentencePieceTrainer.train(
        sentence_iterator=iter(PAGE.splitlines()),
        model_writer=stored,
        model_type="bpe",
        vocab_size=900,
        character_coverage=0.98,
        byte_fallback=True,
        add_dummy_prefix=add_space_prefix,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        num_threads=1,
        minloglevel=2,
    )
    model = library.SentencePieceProcessor(model_proto=stored.getvalue())
    ids = range(model.vocab_size())
    kinds = {2: model.is_unknown, 3: model.is_control, 6: model.is_byte}
    return model, prefixed(
        model="llama",
        tokens=list(map(model.id_to_piece, ids)),
        scores=list(map(model.get_score, ids)),
        token_type=[next((kind for kind in kinds if kinds[kind](index)), 1) for index in ids],
        add_space_prefix=None if add_space_prefix else False,
    )
