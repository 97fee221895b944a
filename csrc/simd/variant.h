// Every algorithm, compiled for the instruction set of the file that includes this one.
// That file first defines kName, kLanes, kRegisters and these primitives:
//   at_most(a, b)            a bit for each lane with a <= b (Floats and Ints)
//   append(to, bits, v)      stores the lanes named by `bits` side by side; may write a whole
//   vector add_squares(sum, v)      each lane plus the squares of its two 16-bit halves
//   add_bytes(sum, u, s)     each lane plus the dot product of its unsigned and signed bytes
//   add_bf16(sum, a, b)      the same for two bfloat16 halves; only with CIGE_BF16
//   popcount(v)              of each lane
// add_bytes takes unsigned bytes up to 2 * kByteLevels + 1, and costs kByteCost where a fused
// multiply-add costs 2.

namespace {
#include "../block_hash.h"
#include "../conv.h"
#include "../credit.h"
#include "../frequency.h"
#include "../lookup.h"
#include "../patches.h"
#include "../score.h"
}  // namespace

extern const Variant variant = {
    kName, make_codes, make_filters, patches, block_hash, score, credit,
};
