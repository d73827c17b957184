"""Each request has a row of `Workspace.requests`, with these int64 columns."""

from vllm.triton_utils import tl

KIND = tl.constexpr(0)  # one of the next three
GREEDY, UNFILTERED, FILTERED = map(tl.constexpr, range(3))
FIRST_ROW = tl.constexpr(1)  # in the logits
ANCHOR = tl.constexpr(2)  # position of the first row
SEED = tl.constexpr(3)
TOP_K = tl.constexpr(4)  # 0 for off
TEMPERATURE = tl.constexpr(5)  # the bits of an fp32, like the next two
TOP_P = tl.constexpr(6)
MIN_P = tl.constexpr(7)
SLOT = tl.constexpr(8)
LAST = tl.constexpr(9)  # deepest row that can still matter, or -1 for none
ACCEPTED = tl.constexpr(10)  # -1: as many drafts as equal the target's own draws
# Two arrays of `Sizes.padded_width` start here: the draft that each row judges, or -1,
# and then the bits of each greedy draft's own score.
DRAFTS = tl.constexpr(16)
