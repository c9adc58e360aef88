// What a caller hands to the kernels. Plain data, so that separately built libraries can share it.
// paddle_opt_ext/common/request.py mirrors the enums, Settings and the layout of the sums, and the
// package refuses kernels that were built from another version of this file.
#pragma once

#include <cstdint>

namespace optext {

enum class Dtype : int32_t {
  kAbsent,
  kFloat32,
  kFloat64,
  kFloat16,
  kBfloat16,
  kInt8,
  kUint8,
  kInt16,
  kInt64,
  kBool,
  kInt32,
  kOther
};

// The numbers are DLPack's.
enum class Memory : int32_t { kOther = 0, kCpu = 1, kCuda = 2, kCudaPinned = 3 };

// A tensor as it is at this step.
struct View {
  void* data = nullptr;
  int64_t size = 0;
  uint64_t shape_hash = 0;
  Dtype dtype = Dtype::kAbsent;
  Memory memory = Memory::kOther;
  int32_t device = 0;
  bool contiguous = false;

  void set_shape(const int64_t* extents, int64_t rank) {
    size = 1;
    shape_hash = 0;
    for (int64_t axis = 0; axis < rank; ++axis) {
      size *= extents[axis];
      shape_hash = (shape_hash + static_cast<uint64_t>(extents[axis]) + 1) * 0x9e3779b97f4a7c15u;
    }
  }
};

// The parameter's dtype together with what adds precision to it.
enum class Weights : int64_t {
  kFloat32,
  kFloat64,
  kFloat16,
  kBfloat16,
  kFloat16Master,
  kBfloat16Master,
  kSplit32,
  kSplit24,
  kStochastic
};

enum class Moments : int64_t { kFull, kBfloat16, kInt8 };

enum class Clip : int64_t { kNone, kGlobalNorm, kNorm, kValue };

constexpr int kMostBuffers = 3, kMostConstants = 6;

// One parameter's options. Every field takes eight bytes, so there is no padding to agree on.
struct Settings {
  int64_t rule;     // its number in rules.h
  int64_t buffers;  // how many of the rule's are in use
  double constants[kMostConstants];

  Weights weights;
  Moments moments;
  int64_t total_size;  // over all shards
  int64_t noise_key;
  // A flat slice begins at this element of its shard, and ends in padding that is left alone.
  int64_t first_element, padding;
  double rate_scale, weight_decay;
  double peak_rate;    // for corrected weight decay; 0 turns it off
  double grad_factor;  // on the clipped gradient; -1 maximizes
  double l1, l2;
  int64_t caution;
  int64_t adapt;  // whether a rule with layer norms applies them to this tensor

  Clip clip;
  int64_t clip_group;          // tensors with one number share one global norm; 0 is the rest
  double clip_low, clip_high;  // the two norm clips use clip_high alone

  // For a rule with blocks, the tensor is a matrix whose rows or columns are `lines`. Blocks repeat
  // in a pattern: `heads` blocks of `head_width` lines, then `singles` blocks of one line, or with
  // `pooled` one last block for all singles. It may also be `stacks` matrices, each with its own
  // blocks of columns.
  int64_t by_column, lines, head_width, heads, singles, pooled, stacks;
  // For a factored rule, else 0: each matrix's rows, which are blocks too, before its columns.
  int64_t rows;
  // This shard holds `local_lines` from `first_line` on.
  int64_t first_line, local_lines;
  // For a flat slice, else 0: the matrix's width, and the column at which the slice begins. In a
  // stack, that counts on through the rows of the slice's first matrix.
  int64_t width, first_column;
  // For stacks or a factored rule, else 0: this shard's first matrix, and the elements that it
  // holds of each.
  int64_t first_stack, stack_size;
  int64_t first_row;  // of this shard, for a factored rule
};

// Each buffer is followed by its scales, which only int8 has.
enum Role { kParam, kGrad, kMaster, kStep, kFirstBuffer, kRoles = kFirstBuffer + 2 * kMostBuffers };

constexpr int kDirection = kFirstBuffer + 2;  // Muon's, in the place of a second buffer

struct Update {
  View views[kRoles];
  Settings settings;
};

// A step runs these in order. Only a request that includes the last one writes to parameters and
// state, except for a tensor that is given a direction: see rules/muon.h.
// Between two stages a distributed caller adds up the sums of all ranks.
enum Stage { kMeasure, kCount, kNorm, kApply };

// The float64 buffer `sums` holds a header, one total of squared gradients for each clip group,
// one row for each TensorSum with an entry for each tensor, and then the sums of blocks.
enum Header { kSkipped, kGradNorm, kHeaderSize };
enum TensorSum {
  kGradSquares,
  kAgreeing,
  kWeightSquares,
  kUpdateSquares,
  kTrustRatio,
  // For tracking. No pass reads these, so they stay this shard's own between the stages.
  kTrackedGradient,
  kTrackedWeight,
  kTrackedChange,
  kTensorSums
};

struct Request {
  const Update* updates;
  int64_t count;
  int64_t clip_groups;
  View sums;
  View workspace;
  double rate;
  View device_rate;  // replaces `rate` when present
  View found_inf;
  View loss_scale;
  bool measure;  // whether to take the gradients' norms
  bool skip_nonfinite;
  bool tracks;  // whether to sum the squares of each gradient, weight and change; needs `measure`
  int32_t first_stage, last_stage;
  bool has_table;  // an earlier stage of this step has left its table in this workspace
  void* stream;
};

struct Outcome {
  enum { kDone, kNeedsWorkspace, kRefused, kFailed } status = kDone;
  int64_t workspace_bytes = 0;  // kNeedsWorkspace: nothing ran; call again with this much
  int64_t tensor = -1;          // kRefused: nothing ran, because of this update (if not -1)
  char message[240] = {};
};

using Entry = void (*)(const Request*, Outcome*);

}  // namespace optext
