"""The prompt role: it prefills, offers the KV to a decode node, and samples the first token."""
