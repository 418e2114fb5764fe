"""Who a film belongs to: identity, opt-outs, splits and history."""
