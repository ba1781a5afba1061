"""How much one request, and all of them together, may ask for. See docs/reference/api.md."""

MAX_BODY_BYTES = 8 * 2**20
# Of all live requests, from the first byte that is uploaded. A small body is never refused for it.
MAX_HELD_BODY_BYTES = 2**30
SMALL_BODY_BYTES = 256 * 2**10
# How long a client may pause in the middle of a body.
MAX_STALLED_BODY_SECONDS = 60
MAX_JSON_DEPTH = 64
# Parsing holds the GIL for a time that grows with the number of values, so these bound its pause.
MAX_JSON_VALUES = 2**20 + 2**16
MAX_JSON_STRINGS_AND_CONTAINERS = 2**17

# In one object of a body. Each is compared with the known names.
MAX_UNKNOWN_FIELDS = 256
# How many names of unknown fields a coordinator logs and remembers.
MAX_LOGGED_FIELDS = 256

MAX_PROMPTS = 1024
MAX_CHOICES = 128
# Prompts times n.
MAX_CHOICES_OVER_PROMPTS = 4096
MAX_MESSAGES = 8192
MAX_TOOLS = 512
# For tokenizing and detokenizing, which the context length does not bound.
MAX_TOKENIZED_TOKENS = 2**20

MAX_STOP_STRINGS = 64
MAX_STOP_STRING_CHARS = 1024
MAX_STOP_TOKEN_IDS = 256
MAX_BIASED_TOKENS = 1024
MAX_BAD_WORDS = 256
MAX_BAD_WORD_CHARS = 128
# Over the words of several tokens, each with and without a space. Every step compares them all.
MAX_BAD_WORD_TOKENS = 4096
MAX_LOGPROB_ALTERNATIVES = 20
MAX_GRAMMAR_BYTES = 256 * 2**10
# Of processor time, to compile one.
MAX_GRAMMAR_SECONDS = 5
# Each prompt of a request carries its own copy of the grammar.
MAX_GRAMMAR_BYTES_OVER_PROMPTS = 16 * 2**20

# Each prompt of a request carries its own copy of a preloaded prefix.
MAX_PREFIX_TOKENS_OVER_PROMPTS = 2**24

# A reply's size is estimated from these two. The limit fits 131,072 tokens with 20 alternatives each.
REPLY_BYTES_PER_TOKEN = 8
REPLY_BYTES_PER_LOGPROB = 48
MAX_REPLY_BYTES = 128 * 2**20
# Of logprobs and repeated prompts, over all live replies. A small reply is never refused for it.
MAX_HELD_REPLY_BYTES = 512 * 2**20
SMALL_REPLY_BYTES = 256 * 2**10
# How long a client may leave a large reply unread before its connection is closed.
MAX_STALLED_REPLY_SECONDS = 60

MAX_REQUEST_ID_CHARS = 256
MAX_CACHE_SALT_CHARS = 1024

# Each prompt of a batch counts, from before it is tokenized.
MAX_QUEUED_REQUESTS = 4096
# Of text that waits to be parsed or tokenized, in each of the two thread pools.
MAX_QUEUED_TEXT_BYTES = 512 * 2**20
RETRY_AFTER_SECONDS = 1
# Tokens and their logprob alternatives that may wait for one reader before its request is ended.
MAX_UNREAD_TOKENS = 2**18
