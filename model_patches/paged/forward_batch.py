"""What a step reads, apart from the weights and the cache."""

from typing import NamedTuple

from torch import Tensor


class ForwardBatch(NamedTuple):
    """Decoding, a slice of a prompt and a draft differ only in these numbers."""

    input_ids: Tensor  # int64 [tokens], packed without padding between sequences
    positions: Tensor  # int64 [tokens]
    slot_mapping: Tensor  # int64 [tokens]
    logits_indices: Tensor  # int64: the tokens whose logits are wanted
    seq_lens: Tensor  # int32 [sequences], with the new tokens
    query_start_loc: Tensor  # int32 [sequences + 1]
    block_table: Tensor  # int32 [sequences, blocks]
    # Only where the cache has these pools:
    window_slot_mapping: Tensor | None = None
    window_block_table: Tensor | None = None
    read_slots: Tensor | None = None  # int32 [sequences]: the recurrent state that each starts from, or 0 for none
    write_slots: Tensor | None = None  # int32 [tokens]: where the state after each is stored, or 0 for nowhere
