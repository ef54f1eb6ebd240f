"""SentencePiece's `tokenizer.model` as a `tokenizers` pipeline that gives the same ids.

transformers' conversion depends on the tokenizer class and the release. It can lose a leading space, and
can read a control token in data.
"""

import re
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from icl_engine.errors import ModelError

_SPACE = "▁"


def read(path: Path) -> Any:
    """The file's ModelProto. Refuses the options whose ids `convert` would not reproduce."""
    from google.protobuf.message import DecodeError
    from transformers.convert_slow_tokenizer import import_protobuf

    content = path.read_bytes()
    if re.match(rb"[A-Za-z0-9+/=]+ 0\r?\n", content):
        raise ModelError(
            f"{path.name} is a tiktoken file, which lacks the special tokens and the splitting pattern: "
            "add the model's tokenizer.json"
        )
    try:
        proto = import_protobuf().ModelProto.FromString(content)
    except DecodeError as error:
        raise ModelError(f"{path.name} is damaged, or is not a SentencePiece model") from error
    if not proto.HasField("normalizer_spec"):  # it follows the pieces
        raise ModelError(f"{path.name} is damaged: it ends early")
    trainer, normalizer = proto.trainer_spec, proto.normalizer_spec
    unsupported = {
        f"the {trainer.ModelType.Name(trainer.model_type)} algorithm": trainer.model_type != trainer.BPE,
        f"{normalizer.name} normalisation": normalizer.precompiled_charsmap,
        "whitespace as a suffix": trainer.treat_whitespace_as_suffix,
        "unescaped whitespace": not normalizer.escape_whitespaces,
        "a restricted vocabulary": any(piece.type == piece.UNUSED for piece in proto.pieces),
    }
    for option, used in unsupported.items():
        if used:
            raise ModelError(f"{path.name} uses {option}, which is read only from a tokenizer.json")
    return proto


def convert(proto: Any, added: dict[int, str], legacy: bool) -> Tokenizer:
    """Each stretch between control tokens is encoded as SentencePiece would encode it alone.

    That puts a space in front of it. Unless `legacy`, a space after a control token counts as that one,
    since the chat templates of such folders write it out.
    """
    from transformers.tokenization_utils_base import generate_merges

    names = [added.get(index, piece.piece) for index, piece in enumerate(proto.pieces)]
    kept = [piece for name, piece in zip(names, proto.pieces, strict=True) if piece.piece == name]
    merged = sorted((piece for piece in kept if piece.type == piece.NORMAL), key=lambda piece: -piece.score)
    tokenizer = Tokenizer(
        models.BPE(
            {name: index for index, name in enumerate(names)},
            generate_merges({piece.piece: rank for rank, piece in enumerate(merged)}),
            unk_token=names[proto.trainer_spec.unk_id],
            fuse_unk=True,
            byte_fallback=proto.trainer_spec.byte_fallback,
        )
    )
    controls = [i for i, piece in enumerate(proto.pieces) if piece.type in (piece.CONTROL, piece.UNKNOWN)]
    tokenizer.add_special_tokens([names[index] for index in controls])

    normalising: list[Any] = [normalizers.Replace(" ", _SPACE)]
    splitting: list[Any] = []
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if proto.normalizer_spec.remove_extra_whitespaces:
        normalising.insert(0, normalizers.Replace(Regex(rf"\A +|(?<= ) +|[ {_SPACE}]+\z"), ""))
    if proto.normalizer_spec.add_dummy_prefix:
        # Metaspace adds no prefix where one stands already. No plain space is left, so the first always adds
        # one; the second respells it, and sees to the stretches that the first left out.
        splitting = [
            pre_tokenizers.Metaspace(" ", prepend_scheme="always" if legacy else "first", split=False),
            pre_tokenizers.Metaspace(_SPACE, prepend_scheme="always", split=False),
        ]
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer = normalizers.Sequence(normalising)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(splitting)
    tokenizer.decoder = decoders.Sequence(decoding)
    return tokenizer


def keep_user_pieces_whole(proto: Any, tokenizer: Tokenizer, template: str) -> None:
    """SentencePiece cuts user-defined pieces out before it merges. Added tokens would each bring a space."""
    pieces = {
        piece.piece
        for index, piece in enumerate(proto.pieces)
        if piece.type == piece.USER_DEFINED and tokenizer.token_to_id(piece.piece) == index
    }
    added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    markers = {piece for piece in pieces - added if piece in template and re.fullmatch(r"<.+>|\[.+\]", piece)}
    tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in sorted(markers)])
    # Added tokens are matched before spaces are respelled, so they miss the pieces that hold one.
    whole = {piece for piece in pieces if _SPACE in piece or piece not in added | markers}
    if not whole:
        return
    # `ignore_merges` looks a piece up whole, and would do so for any stretch that spells an entry, such as
    # "</s>" in data. Those that merging does not reach are cut first, where merging leaves a boundary.
    cuts = []
    for entry in sorted(tokenizer.get_vocab(with_added_tokens=False).keys() - whole):
        first, *rest = tokenizer.model.tokenize(entry)
        if rest:
            head = first.value if entry.startswith(first.value) else entry[0]
            cuts.append(rf"{re.escape(head)}(?={re.escape(entry.removeprefix(head))}\z)")
    longest_first = "|".join(map(re.escape, sorted(whole, key=lambda piece: (-len(piece), piece))))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            tokenizer.pre_tokenizer,
            pre_tokenizers.Split(Regex(longest_first), "isolated"),
            pre_tokenizers.Split(Regex(rf"\A(?:{'|'.join(cuts)})"), "isolated"),
        ]
    )
    tokenizer.model.ignore_merges = True
