import torch

from tests.conformance.ops_table import PAGE, core_fallbacks, with_current_table


def test_the_table_in_the_docs_is_current():
    page = PAGE.read_text()
    assert page == with_current_table(page), "run: python -m tests.conformance.ops_table"


def test_no_core_pointwise_view_reduction_or_indexing_op_falls_back():
    fallbacks = core_fallbacks()
    assert torch.ops.aten.topk.default in fallbacks
    for op in fallbacks:
        assert not op.is_view
        assert {torch.Tag.pointwise, torch.Tag.reduction}.isdisjoint(op.tags), op
        assert not any(word in op.name() for word in ("index", "gather", "scatter")), op
