// Every algorithm, compiled for the instruction set of the file that includes this one.
//
// That file first defines kName, kLanes, kRegisters and these primitives:
//   at_most(a, b)         a bit for each lane with a <= b, for Floats and for Ints
//   append(to, bits, v)   stores the lanes named by `bits` side by side; may write a whole vector
//   add_squares(sum, v)   each lane plus the squares of its two 16-bit halves
//   add_bytes(sum, u, s)  each lane plus the dot product of its unsigned and signed bytes
//   from_bytes(from)      kLanes bytes in memory, one in each lane
//   to_bytes(v)           lanes from 0 to 255, as bytes
//   popcount(v)           the number of set bits in each lane
// add_bytes takes unsigned bytes up to 2 * kByteLevels + 1, and costs kByteCost where a fused
// multiply-add costs 2.
//
// With CIGE_BF16 it also defines:
//   add_bf16(sum, a, b)   each lane plus the dot product of its two bfloat16 halves
// With CIGE_SHORT_SUMS, for processors that lack a dot product of four bytes:
//   add_byte_pairs(sum, u, s)  each 16-bit half plus the dot product of its two bytes
//   sum_of_halves(v)           the sum of each lane's two 16-bit halves

namespace {
#include "../block_hash.h"
#include "../conv.h"
#include "../credit.h"
#include "../frequency.h"
#include "../integer_conv.h"
#include "../lookup.h"
#include "../patches.h"
#include "../pixel_bytes.h"
#include "../resize.h"
#include "../score.h"
}  // namespace

extern const Variant variant = {
    kName,      make_codes, make_filters, make_integer_filters, patches, pixel_bytes, resize,
    block_hash, score,      credit,
};
