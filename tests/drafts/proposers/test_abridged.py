"""A draft reads only the start and the end of a long prompt."""

import pytest

from hf_ahsd.drafts.abridged import gap_in
from tests import tiny


@pytest.mark.parametrize("has_core", [True, False])
def test_it_reads_the_ends_and_the_answer_is_plains(has_core, request):
    if not has_core:
        request.getfixturevalue("without_core")
    model, inputs = tiny.build(max_position_embeddings=2048), tiny.batch([1400, 30])
    draft = tiny.noised(model)
    with tiny.passes_of(draft) as passes:
        stats = tiny.assert_equals_plain(model, draft, inputs, max_new_tokens=20).ahsd_stats
    prompt, gap = tiny.unpadded(inputs)[0], gap_in(1400)
    read = max((row for each in passes for row in each.tolist()), key=len)
    assert gap > 0 and read[:384] == [*prompt[:256], *prompt[256 + gap :]][:384]
    assert stats.accepted > 0


def test_the_gap_seldom_moves_as_a_text_grows():
    gaps = [gap_in(length) for length in range(4000)]
    assert not any(gaps[:512]) and len(set(gaps)) < 32
    assert all(384 <= length - gap < 512 for length, gap in enumerate(gaps) if gap)
