"""Request limits. The server enforces them, and the client splits its batches to stay within them."""

MAX_IMAGES = 4096
MAX_TENSOR_BYTES = 64 * 2**20
MAX_MESSAGE_BYTES = MAX_TENSOR_BYTES + 2**20
MAX_COTANGENTS = 1024
MAX_DRAWS = 1024
MAX_REQUEST_ID_LENGTH = 64
MAX_TAG_LENGTH = 128
MAX_REPLAYS = 8
MAX_REQUESTS_PER_KEY = 64  # In flight on one server.
MAX_BYTES_PER_KEY = 256 * 2**20  # The total size of those requests.

MESSAGE_SIZE_OPTIONS = [
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
]
