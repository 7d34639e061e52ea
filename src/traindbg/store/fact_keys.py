"""Keys of the facts that both conditions and other tools' files know."""

ACTIVATION = "activation"
HISTOGRAM = "histogram"  # As JSON text: a `[left, width, count]` for each bucket.
OPERATOR_OVERFLOW = "operator_overflow"  # 1 or 0, where a chip tells.
# 1 where a tensor is known to hold such values, though its row's count of them is null.
HOLDS = {"nan": "holds_nan", "pos_inf": "holds_pos_inf", "neg_inf": "holds_neg_inf"}
