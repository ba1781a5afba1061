"""The Triton kernel that copies a table of spans. Only CUDA code imports this."""

import triton
import triton.language as tl


@triton.jit
def copy_spans(table, WORDS: tl.constexpr, BYTES: tl.constexpr):  # type: ignore[no-untyped-def]
    """Each program copies one row of `table`: source address, target address, length.

    Everything that varies is in the table, so Triton has no argument to specialise on and compiles once.
    """
    row = table + 3 * tl.program_id(0)
    source = tl.load(row)
    target = tl.load(row + 1)
    length = tl.load(row + 2).to(tl.int32)

    # Whole 16-byte vectors where both ends are aligned, then whatever is left byte by byte.
    vectors = tl.where(((source | target) & 15) == 0, length // 16, 0)
    words = vectors * 4
    source_words = tl.multiple_of(source.to(tl.pointer_type(tl.int32)), 16)
    target_words = tl.multiple_of(target.to(tl.pointer_type(tl.int32)), 16)
    for first_word in range(0, words, WORDS):
        word = first_word + tl.arange(0, WORDS)
        tl.store(target_words + word, tl.load(source_words + word, mask=word < words), mask=word < words)

    source_bytes = source.to(tl.pointer_type(tl.int8))
    target_bytes = target.to(tl.pointer_type(tl.int8))
    for first_byte in range(vectors * 16, length, BYTES):
        byte = first_byte + tl.arange(0, BYTES)
        tl.store(target_bytes + byte, tl.load(source_bytes + byte, mask=byte < length), mask=byte < length)


def launch(table: object, rows: int) -> None:
    copy_spans[(rows,)](table, WORDS=4096, BYTES=1024, num_warps=8)
