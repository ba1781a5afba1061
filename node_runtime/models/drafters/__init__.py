"""Small models that draft tokens from a target model's hidden states."""
