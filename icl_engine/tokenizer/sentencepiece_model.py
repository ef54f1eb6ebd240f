"""SentencePiece's `tokenizer.model` as a `tokenizers` pipeline that gives the same ids.

transformers' converter builds the pipeline, and this module corrects it. The tests that show the need for each
correction are in tests/tokenizer/test_tokenizer_files.py.
"""

import re
from copy import deepcopy
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers

from icl_engine.errors import ModelError

_SPACE = "▁"


def read(path: Path) -> Any:
    """Return the file's ModelProto. A file is refused if `convert` is not known to reproduce its ids."""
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
    """Return a pipeline that encodes each stretch between control tokens as SentencePiece would encode it alone.

    That puts a space in front of the stretch. Unless `legacy`, a space after a control token counts as that one,
    since the chat templates of such folders write it out. `added` holds the folder's own names for pieces, by id.
    """
    from transformers.convert_slow_tokenizer import SpmConverter

    proto = deepcopy(proto)
    names = [added.get(index, piece.piece) for index, piece in enumerate(proto.pieces)]
    controls = [names[i] for i, x in enumerate(proto.pieces) if x.type in (x.CONTROL, x.UNKNOWN)]
    proto.trainer_spec.unk_piece = names[proto.trainer_spec.unk_id]
    for name, piece in zip(names, proto.pieces, strict=True):
        if name != piece.piece or piece.type == piece.USER_DEFINED:  # see keep_user_pieces_whole
            piece.type = piece.UNUSED
    vocabulary = {name: index for index, name in enumerate(names)}
    tokenizer = SpmConverter.build_tokenizer_from_spm_proto(proto, vocabulary, legacy=legacy)
    tokenizer.add_special_tokens(controls)
    # Both corrections are shown by test_transformers_converter_alone_gives_other_ids.
    if proto.normalizer_spec.remove_extra_whitespaces:
        # SentencePiece also trims a final U+2581. Of several spaces the first is kept, which decides the offsets.
        trimming = normalizers.Replace(Regex(rf"(?<= ) +|[ {_SPACE}]+\z"), "")
        tokenizer.normalizer = normalizers.Sequence([trimming, tokenizer.normalizer])
    if proto.normalizer_spec.add_dummy_prefix and not legacy:
        # Metaspace adds no prefix where one stands already. No plain space is left, so the first always adds
        # one; the second respells it, and sees to the stretches that the first left out.
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Metaspace(" ", prepend_scheme="first", split=False),
                pre_tokenizers.Metaspace(_SPACE, prepend_scheme="always", split=False),
            ]
        )
    return tokenizer


def keep_user_pieces_whole(proto: Any, tokenizer: Tokenizer, template: str) -> None:
    """Cut user-defined pieces out before merging, as SentencePiece does. As added tokens, each would bring a space.

    The converter's own way lets data become a control token: see test_transformers_converter_alone_reads_controls.
    """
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
            *filter(None, [tokenizer.pre_tokenizer]),
            pre_tokenizers.Split(Regex(longest_first), "isolated"),
            pre_tokenizers.Split(Regex(rf"\A(?:{'|'.join(cuts)})"), "isolated"),
        ]
    )
    tokenizer.model.ignore_merges = True
