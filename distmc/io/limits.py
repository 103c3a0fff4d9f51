"""Limits on input size, each far above typical values."""

LINE = 16 << 20  # characters in a line of text or a JSON record
COLUMNS = 16_384
ID = 1024  # bytes
JSON_DOCUMENT = 256 << 20  # bytes of a table in a single JSON object, parsed in memory
ARCHIVE_DEPTH = 3
ARCHIVE_MEMBERS = 10_000
UNPACKED_RATIO = 200  # typical compression is 4:1 for ratings, and 1,000:1 for a repeated byte
UNPACKED_ALLOWANCE = 256 << 20  # decompressed bytes that are exempt from the ratio
WORKBOOK = 2 << 30  # decompressed bytes
SHEET_CELLS = 50_000_000  # in a sheet's bounding box, including empty cells
MAX_LEVELS = 128  # distinct ratings; more are binned into quantiles
