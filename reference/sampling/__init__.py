"""From logits to tokens: filters, the drafter, the verifier, and how many drafts to verify."""
