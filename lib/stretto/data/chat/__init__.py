"""From a conversation to text and the answers in it, through the tokenizer's chat template."""
