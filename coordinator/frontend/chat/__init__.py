"""Chat templates, tools, and the formats in which models write reasoning and tool calls."""
