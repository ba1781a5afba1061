"""The served model's text: its tokenizer, its chat template and the formats of its replies."""
